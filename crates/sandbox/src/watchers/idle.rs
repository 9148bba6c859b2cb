//! Puts to sleep the sandboxes that have an idle policy and nothing to do.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_machine::{Calls, Machines};
use aenv_types::SandboxId;
use jiff::Timestamp;
use tokio::task::JoinHandle;
use tokio::time::sleep;

use crate::command::Command;
use crate::idle::{Verdict, judge};
use crate::lifecycle::{Input, after};
use crate::registry::Registry;

const INTERVAL: Duration = Duration::from_millis(250);
/// A guest is first asked this long after a call. Calls come in bursts, and each answer costs a walk through its processes.
const MIN_QUIET: Duration = Duration::from_millis(500);

pub(crate) async fn watch(registry: &Arc<Registry>, machines: &Machines) {
    let mut watches: HashMap<SandboxId, JoinHandle<_>> = HashMap::new();
    let can_advance_clock = machines.can_advance_clock();
    loop {
        watches.retain(|_, watch| !watch.is_finished());
        for vm in machines.budget().vms() {
            if let Some(id) = vm.sandbox
                && let Some(time) = policy(registry, &id)
            {
                let watch = || {
                    tokio::spawn(sleep_if_idle(
                        registry.clone(),
                        id.clone(),
                        vm.calls,
                        time,
                        can_advance_clock,
                    ))
                };
                watches.entry(id.clone()).or_insert_with(watch);
            }
        }
        sleep(INTERVAL).await;
    }
}

/// Watches the sandbox for `time`, or until it gets a call.
async fn sleep_if_idle(
    registry: Arc<Registry>,
    id: SandboxId,
    calls: Calls,
    time: Duration,
    can_advance_clock: bool,
) -> Option<()> {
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
    let now = Timestamp::now();
    let Verdict::Sleep(length) = judge(&before?, &activity().await?, time, can_advance_clock) else {
        return None;
    };
    let idle = Input::Idle(length.map(|length| after(now, length)));
    if let Err(error) = registry.send(&id, Command::IfQuiet(began.elapsed(), idle)).await {
        tracing::warn!("sandbox {id} is idle, and could not be put to sleep: {error}");
    }
    Some(())
}

fn policy(registry: &Registry, id: &SandboxId) -> Option<Duration> {
    registry.running(id, |sandbox| sandbox.settings.idle)?
}
