//! Follows the containers that run on this node, and pauses or removes those that have stopped.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::KeyHolder;
use aenv_guest_protocol::container::{Phase, STATUS_PATH, Statuses};
use aenv_machine::{Calls, MAX_REPLY};
use aenv_sync::{InUse, lock};
use aenv_types::{Id, SandboxId};
use jiff::Timestamp;
use tokio::sync::{OwnedMutexGuard, RwLock, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::record::Container;
use super::{events, removal, status};
use crate::{Control, ProjectControl, Result, detached};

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
    turns: InUse<Id, tokio::sync::Mutex<()>>,
    groups: InUse<SandboxId, RwLock<()>>,
    changes: InUse<SandboxId, watch::Sender<()>>,
}

impl Watchers {
    /// Keeps others on this node from recording the container's status.
    pub(super) async fn turn(&self, id: &Id) -> OwnedMutexGuard<()> {
        self.turns.get_or(id.clone(), Arc::default).lock_owned().await
    }

    /// It is locked for writing while a container is added to the sandbox, or removed from it.
    pub(super) fn group(&self, id: &SandboxId) -> Arc<RwLock<()>> {
        self.groups.get_or(id.clone(), Arc::default)
    }

    /// Tells of the changes to a sandbox's containers that this process records, for as long as it is held.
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
                ensure_watched(&ProjectControl::of(control.clone(), &project, KeyHolder::Operator), &id, 0);
            }
        }
        if forgotten.elapsed() > FORGET_INTERVAL {
            forgotten = Instant::now();
            // A failure is met again in the next round.
            if control.catalog.has_polling_turn() {
                let _ = control.catalog.forget_containers(Timestamp::now() - events::LIFETIME).await;
            }
        }
        sleep(SCAN_INTERVAL).await;
    }
}

/// The statuses up to `revision` are on record already.
pub(super) fn ensure_watched(project: &ProjectControl, id: &SandboxId, revision: u64) {
    if lock(&project.control.containers.watched).insert(id.clone()) {
        let (project, id) = (project.clone(), id.clone());
        tokio::spawn(async move {
            // After a failure the next scan begins anew, if the sandbox still runs.
            let _ = follow(&project, &id, revision).await;
            lock(&project.control.containers.watched).remove(&id);
            // A sandbox's end is on record before its connections break, and well before its VM is cleared away.
            project.control.containers.notify(&id);
        });
    }
}

async fn follow(project: &ProjectControl, id: &SandboxId, mut revision: u64) -> Option<()> {
    let agent = project.sandboxes.agent_if_running(id).await.ok()??;
    let calls = agent.calls();
    // Watching must not keep the sandbox awake.
    let agent = agent.unnoticed();
    let (mut removals, mut removed) = (JoinSet::<crate::Result<()>>::new(), HashSet::new());
    let (mut due, mut are_stopped) = (Instant::now() - REPORT_BURST * REPORT_INTERVAL, false);
    while !project.control.sandboxes.is_closing() {
        let next = async {
            tokio::time::sleep_until(due).await;
            agent.ask::<Statuses>(STATUS_PATH, &revision, Duration::MAX, MAX_REPLY).await.ok()
        };
        let mut reported = tokio::select! {
            reported = next => reported?,
            Some(outcome) = removals.join_next() => {
                outcome.ok()?.ok()?;
                continue;
            }
            _ = pause_when_quiet(project, id, &calls), if are_stopped => return None,
        };
        project.sandboxes.command_log(id, &agent).add(std::mem::take(&mut reported.results));
        revision = reported.revision;
        due = due.max(Instant::now() - REPORT_BURST * REPORT_INTERVAL) + REPORT_INTERVAL;
        let containers = status::record_all(project, id, &reported).await.ok()?;
        // A fork has no containers until a moment after its start.
        are_stopped = containers.iter().map(Container::is_stopped).reduce(|one, other| one && other)?;
        for container in
            containers.into_iter().filter(|it| is_to_be_removed(it) && removed.insert(it.id().clone()))
        {
            let project = project.clone();
            // It goes on by itself, because the end of the VM ends the watcher.
            removals
                .spawn(detached(async move { removal::destroy(&project, &container, Duration::MAX).await }));
        }
    }
    None
}

/// A relay removes a container that has bind mounts, once it has fetched their files.
fn is_to_be_removed(Container { record, status, .. }: &Container) -> bool {
    record.is_removed_at_exit
        && !record.has_binds
        && (status.phase == Phase::Exited || !status.error.is_empty())
}

async fn pause_when_quiet(project: &ProjectControl, id: &SandboxId, calls: &Calls) -> Result<()> {
    sleep(PAUSE_DELAY).await;
    while calls.quiet_for() < Some(PAUSE_DELAY) {
        sleep(SCAN_INTERVAL).await;
    }
    let (project, id) = (project.clone(), id.clone());
    detached(async move { Ok(project.sandboxes.pause_if_quiet(&id, PAUSE_DELAY).await?) }).await
}
