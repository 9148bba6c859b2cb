//! Finds the sandboxes that need attention and have no task to give it.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_machine::{Machines, Subject};
use aenv_types::{Sandbox, State};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use crate::command::Command;
use crate::lifecycle::Input;
use crate::records::Records;
use crate::registry::Registry;

/// How late a paused sandbox may be deleted, and a sleeping one woken.
const EXPIRY_INTERVAL: Duration = Duration::from_secs(2);
const EXPIRED_AT_ONCE: usize = 64;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);
/// One sweep in this many also asks the storage daemon what it has.
const THOROUGH_SWEEPS: u32 = 10;

/// Runs once, and finds the sandboxes whose VM has gone together with its directory.
pub(crate) async fn recover_running(registry: &Arc<Registry>, catalog: &Catalog) {
    let sandboxes = loop {
        match catalog.own_sandboxes().await {
            Ok(sandboxes) => break sandboxes,
            Err(_) => sleep(SWEEP_INTERVAL).await,
        }
    };
    for sandbox in sandboxes.iter().filter(|sandbox| matches!(sandbox.state, State::Running { .. })) {
        let _ = registry.post(&sandbox.id, Command::Recover);
    }
}

/// Finds every VM and every note that a crash, a reload, a panic or a cancelled start has left behind.
pub(crate) async fn sweep(registry: &Arc<Registry>, machines: &Machines, records: &Records) {
    let inventory = machines.inventory();
    for round in (0..THOROUGH_SWEEPS).cycle() {
        let mut owners = records.unrecorded.sandboxes();
        if let Ok(Ok(unattended)) = timeout(SWEEP_INTERVAL, inventory.unattended(round == 0)).await {
            owners.extend(unattended);
        }
        for id in owners.iter().filter(|id| !inventory.locks().is_held(Subject::Sandbox(id))) {
            let _ = registry.post(id, Command::Recover);
        }
        sleep(SWEEP_INTERVAL).await;
    }
}

/// Paused, sleeping and ended sandboxes have no task to watch their time.
pub(crate) async fn expire(registry: &Arc<Registry>, catalog: &Catalog, keep_ended: Duration) {
    loop {
        let has_turn = catalog.has_polling_turn();
        // A cluster's node owns a sandbox that does not run only while that has a task.
        let due = match has_turn || registry.has_stopped_sandboxes() {
            true => catalog.due_sandboxes(Timestamp::now(), has_turn).await.unwrap_or_default(),
            false => Vec::new(),
        };
        // A failure is met again in the next round. A sandbox that is stuck must not hold up the others.
        let tick = async |sandbox: Sandbox| {
            drop(timeout(EXPIRY_INTERVAL, registry.apply(&sandbox.id, Input::Tick)).await)
        };
        stream::iter(due).for_each_concurrent(EXPIRED_AT_ONCE, tick).await;
        if has_turn {
            let _ = catalog.forget_terminations(Timestamp::now() - keep_ended).await;
        }
        sleep(EXPIRY_INTERVAL).await;
    }
}
