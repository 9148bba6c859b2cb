//! Puts to sleep the sandboxes that have an idle policy and nothing to do.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_guest_protocol::control::Activity;
use aenv_machine::{Calls, Machines};
use aenv_types::SandboxId;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::command::Command;
use crate::lifecycle::Input;
use crate::registry::Registry;

const INTERVAL: Duration = Duration::from_millis(250);
/// A guest is first asked this long after a call. Calls come in bursts, and each answer costs a walk through its processes.
const MIN_QUIET: Duration = Duration::from_millis(500);
/// The share of one CPU that counts as idle. Servers that only tend their timers stay under it.
const IDLE_SHARE: f64 = 0.01;

pub(crate) async fn watch(registry: &Arc<Registry>, machines: &Machines) {
    let mut watches: HashMap<SandboxId, JoinHandle<_>> = HashMap::new();
    loop {
        watches.retain(|_, watch| !watch.is_finished());
        for vm in machines.budget().vms() {
            if let Some(id) = vm.sandbox
                && let Some(time) = policy(registry, &id)
            {
                let watch = || tokio::spawn(sleep_if_idle(registry.clone(), id.clone(), vm.calls, time));
                watches.entry(id.clone()).or_insert_with(watch);
            }
        }
        sleep(INTERVAL).await;
    }
}

/// Watches the sandbox for `time`, or until it gets a call.
async fn sleep_if_idle(registry: Arc<Registry>, id: SandboxId, calls: Calls, time: Duration) -> Option<()> {
    let activity = async || registry.apply(&id, Input::Look).await.ok()?.agent?.activity().await.ok();
    calls.quiet_for().filter(|quiet| *quiet >= MIN_QUIET)?;
    let began = Instant::now();
    // A guest that does not answer is asked again only after the whole time.
    let before = activity().await;
    let measured = Instant::now();
    while measured.elapsed() < time {
        sleep(INTERVAL.min(time.saturating_sub(measured.elapsed()))).await;
        (policy(&registry, &id) == Some(time) && calls.last()? < began).then_some(())?;
    }
    was_idle(before?, activity().await?, time).then_some(())?;
    if let Err(error) = registry.send(&id, Command::IfQuiet(began.elapsed(), Input::Idle)).await {
        tracing::warn!("sandbox {id} is idle, and could not be put to sleep: {error}");
    }
    Some(())
}

fn policy(registry: &Registry, id: &SandboxId) -> Option<Duration> {
    registry.running(id, |sandbox| sandbox.settings.idle)?
}

fn was_idle(before: Activity, after: Activity, time: Duration) -> bool {
    !after.is_working
        && after.pid_sum == before.pid_sum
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
            [computed(110), Activity { pid_sum: 1, ..before }, Activity { is_working: true, ..before }]
        {
            assert!(!was_idle(before, after, time));
        }
    }
}
