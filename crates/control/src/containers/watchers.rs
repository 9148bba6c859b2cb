//! Follows the containers that run on this node, and pauses or removes those that have stopped.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::KeyHolder;
use aenv_guest_protocol::container::{Phase, STATUS_PATH, Status};
use aenv_machine::{Calls, MAX_REPLY};
use aenv_sync::{InUse, lock};
use aenv_types::SandboxId;
use jiff::Timestamp;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio::time::{Instant, sleep};

use super::record::Container;
use super::{events, lifecycle, status};
use crate::{Control, ProjectControl, Result};

const SCAN_INTERVAL: Duration = Duration::from_millis(500);
const FORGET_INTERVAL: Duration = Duration::from_secs(600);
/// A container that has stopped is often started, copied from or removed next, so its VM waits for this long.
const PAUSE_DELAY: Duration = Duration::from_secs(10);
/// A guest that reports without end must not keep the catalog busy.
const REPORT_INTERVAL: Duration = Duration::from_millis(100);
const REPORT_BURST: u32 = 10;

#[derive(Default)]
pub(crate) struct Watchers {
    watched: Mutex<HashSet<SandboxId>>,
    turns: InUse<SandboxId, tokio::sync::Mutex<()>>,
    changes: InUse<SandboxId, watch::Sender<()>>,
}

impl Watchers {
    /// Keeps others on this node from recording the container's status.
    pub(super) async fn turn(&self, id: &SandboxId) -> OwnedMutexGuard<()> {
        self.turns.get_or(id.clone(), Arc::default).lock_owned().await
    }

    /// Tells of the changes that this process records, for as long as it is held.
    pub(super) fn changes(&self, id: &SandboxId) -> Arc<watch::Sender<()>> {
        self.changes.get_or(id.clone(), Arc::default)
    }

    pub(super) fn notify(&self, id: &SandboxId) {
        self.changes.get(id).inspect(|changes| changes.send_replace(()));
    }
}

/// Runs for as long as this process serves.
pub async fn watch(control: Arc<Control>) {
    let mut forgotten = Instant::now();
    loop {
        for (project, id) in control.sandboxes.running_containers() {
            if !lock(&control.containers.watched).contains(&id) {
                ensure_watched(&ProjectControl::of(control.clone(), &project, KeyHolder::Operator), &id);
            }
        }
        if forgotten.elapsed() > FORGET_INTERVAL {
            forgotten = Instant::now();
            // A failure is met again in the next round.
            let _ = control.catalog.forget_containers(Timestamp::now() - events::LIFETIME).await;
        }
        sleep(SCAN_INTERVAL).await;
    }
}

pub(super) fn ensure_watched(project: &ProjectControl, id: &SandboxId) {
    if lock(&project.control.containers.watched).insert(id.clone()) {
        let (project, id) = (project.clone(), id.clone());
        tokio::spawn(async move {
            // After a failure the next scan begins anew, if the sandbox still runs.
            let _ = follow(&project, &id).await;
            lock(&project.control.containers.watched).remove(&id);
        });
    }
}

async fn follow(project: &ProjectControl, id: &SandboxId) -> Option<()> {
    let agent = project.sandboxes.agent_if_running(id).await.ok()??;
    let calls = agent.calls();
    // Watching must not keep the sandbox awake.
    let agent = agent.unnoticed();
    let next = async |revision: u64| {
        agent.ask::<Status>(STATUS_PATH, &revision, Duration::MAX, MAX_REPLY).await.ok()
    };
    let mut reported = next(0).await?;
    let mut due = Instant::now();
    while !project.control.sandboxes.is_closing() {
        let revision = reported.revision;
        let container = status::record(project, id, reported).await.ok()??;
        due = due.max(Instant::now() - REPORT_BURST * REPORT_INTERVAL) + REPORT_INTERVAL;
        reported = tokio::select! {
            reported = async { tokio::time::sleep_until(due).await; next(revision).await } => reported?,
            _ = put_away(project, container.clone(), &calls), if container.is_stopped() => return None,
        };
    }
    None
}

/// Clients that still read the container's output are waited for.
async fn put_away(project: &ProjectControl, container: Container, calls: &Calls) -> Result<()> {
    let Container { record, status, .. } = &container;
    let has_ended = status.phase == Phase::Exited || !status.error.is_empty();
    // A relay removes a container that has bind mounts, once it has fetched their files.
    let is_removed = record.is_removed_at_exit && has_ended && !record.has_binds;
    let delay = if is_removed { Duration::ZERO } else { PAUSE_DELAY };
    let began = Instant::now();
    while calls.quiet_for().map(|quiet| quiet.min(began.elapsed())) < Some(delay) {
        sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), SCAN_INTERVAL)).await;
    }
    // These are tasks of their own, because the end of the VM ends the watcher.
    let project = project.clone();
    crate::detached(async move {
        match is_removed {
            true => lifecycle::destroy(&project, &container).await,
            false => Ok(project.sandboxes.pause_if_quiet(container.id(), delay).await?),
        }
    })
    .await
}
