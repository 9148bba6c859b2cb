//! Putting to sleep the sandboxes that have an idle policy, and nothing to do.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use aenv_guest_protocol::control::Activity;
use aenv_sync::lock;
use aenv_types::Id;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::Sandboxes;
use crate::lifecycle::Request;
use crate::orders::{Inbox, Order};

const INTERVAL: Duration = Duration::from_millis(250);
/// Calls come in bursts, and each look costs the guest a walk through its processes.
const SETTLING: Duration = Duration::from_millis(500);
/// Of one CPU. Servers that only tend their timers stay under it.
const IDLE_SHARE: f64 = 0.01;

impl Sandboxes {
    pub(crate) async fn watch_idleness(self) {
        let mut watches: HashMap<Id, JoinHandle<_>> = HashMap::new();
        loop {
            watches.retain(|_, watch| !watch.is_finished());
            for (id, time) in self.idle_policies() {
                watches
                    .entry(id.clone())
                    .or_insert_with(|| tokio::spawn(self.clone().sleep_if_idle(id, time)));
            }
            sleep(INTERVAL).await;
        }
    }

    /// Of those that run.
    fn idle_policies(&self) -> Vec<(Id, Duration)> {
        let inboxes = lock(&self.context.inboxes);
        inboxes.iter().filter_map(|(id, inbox)| Some((id.clone(), policy(inbox)?))).collect()
    }

    /// Watches it for `time`, or until it gets a call.
    async fn sleep_if_idle(self, id: Id, time: Duration) -> Option<()> {
        let calls = self.context.node.room.calls_to(&id)?;
        calls.quiet_for().filter(|quiet| *quiet >= SETTLING)?;
        let began = Instant::now();
        // A guest that does not tell is asked again only after the whole time.
        let (before, measured) = (self.activity(&id).await, Instant::now());
        while measured.elapsed() < time {
            sleep(INTERVAL.min(time.saturating_sub(measured.elapsed()))).await;
            let has_same_policy = lock(&self.context.inboxes).get(&id).and_then(policy) == Some(time);
            (has_same_policy && calls.last()? < began).then_some(())?;
        }
        was_idle(before?, self.activity(&id).await?, time).then_some(())?;
        if let Err(error) = self.order(&id, Order::IfQuiet(began.elapsed(), Request::Idle)).await {
            tracing::warn!("sandbox {id} is idle, and could not be put to sleep: {error}");
        }
        Some(())
    }

    async fn activity(&self, id: &Id) -> Option<Activity> {
        self.apply(id, Request::Look).await.ok()?.agent?.activity().await.ok()
    }
}

fn policy(inbox: &Inbox) -> Option<Duration> {
    inbox.running.as_ref()?.settings.idle
}

fn was_idle(before: Activity, after: Activity, time: Duration) -> bool {
    !after.is_working
        && after.census == before.census
        && after.cpu_time.abs_diff(before.cpu_time) <= time.mul_f64(IDLE_SHARE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_sign_of_work_keeps_it_awake() {
        let (before, time) = (Activity::default(), Duration::from_secs(10));
        let computed = |millis| Activity { cpu_time: Duration::from_millis(millis), ..before };
        assert!(was_idle(before, computed(100), time));
        for after in
            [computed(110), Activity { census: 1, ..before }, Activity { is_working: true, ..before }]
        {
            assert!(!was_idle(before, after, time));
        }
    }
}
