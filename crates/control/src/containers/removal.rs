//! Removing containers. The last of a sandbox takes the sandbox with it.

use std::time::{Duration, Instant};

use aenv_guest_protocol::container::{Action, Phase, Status};
use aenv_types::SandboxId;

use super::events::Event;
use super::guest::Guest;
use super::lifecycle::{KILL, kill};
use super::lookup::{find_row, neighbours, row_of, whole};
use super::record::{Container, Record};
use super::status;
use crate::{Error, ProjectControl, Result, detached};

const READERS_TIMEOUT: Duration = Duration::from_secs(30);

/// This also clears away a container whose sandbox was lost.
pub async fn remove(project: &ProjectControl, name: &str, force: bool) -> Result<()> {
    let row = find_row(project, name).await?;
    let id = row.id.clone();
    let Some(container) = whole(row) else {
        return Ok(project.records.catalog.remove_container(&id, &Record::default()).await.map(drop)?);
    };
    let project = project.clone();
    detached(async move {
        if !container.is_stopped() {
            if !force {
                let state: &str = container.state().into();
                return Err(Error::Conflict(format!(
                    "cannot remove container \"/{}\": container is {state}: stop the container before removing or force remove",
                    container.name
                )));
            }
            end_by_force(&project, &container).await?;
        }
        let has_output = container.status.phase == Phase::Exited;
        destroy(&project, &container, if has_output { READERS_TIMEOUT } else { Duration::ZERO }).await
    })
    .await
}

/// The guest is asked only if it outlives the container, or has volumes to save. Only in the second case can it keep its
/// container from being removed.
async fn end_by_force(project: &ProjectControl, container: &Container) -> Result<()> {
    if !container.record.volumes.is_empty() || !neighbours(project, container).await?.is_empty() {
        match kill(project, container.clone(), KILL.signal).await {
            Err(Error::Conflict(_)) => return Ok(()),
            Err(Error::Unavailable(_)) if container.record.volumes.is_empty() => {}
            outcome => return outcome,
        }
    }
    Event::of(container, "kill").with("signal", KILL.signal).announce(project);
    let old = container.status.clone();
    let killed = Status {
        revision: i64::MAX as u64,
        phase: Phase::Exited,
        exits: old.starts,
        pid: 0,
        exit_code: 137,
        ..old
    };
    status::record(project, container.id(), killed).await.map(drop)
}

/// Clients that still read its output get `time` for that.
pub(super) async fn destroy(project: &ProjectControl, container: &Container, time: Duration) -> Result<()> {
    let sandbox = &container.sandbox.id;
    if neighbours(project, container).await?.is_empty() {
        wait_for_readers(project, sandbox, time).await;
    }
    let _turn = project.control.containers.group(sandbox).write_owned().await;
    if container.is_service() && row_of(project, container.id()).await?.is_none_or(|row| row.name.is_none()) {
        return Ok(());
    }
    let others = neighbours(project, container).await?;
    let stays_paused =
        container.has_paused_sandbox() && container.is_stopped() && !others.iter().all(Container::is_stopped);
    if others.is_empty() {
        end_sandbox(project, sandbox).await?;
    } else {
        let is_in_guest = stays_paused || !delete_in_guest(project, container).await?;
        project
            .sandboxes
            .note_removed_service(sandbox, container.record.spec.key.clone(), is_in_guest)
            .await?;
    }
    // The record goes, because its variables may be secret.
    if project.records.catalog.remove_container(container.id(), &Record::default()).await? {
        Event::of(container, "destroy").announce(project);
    }
    project.control.containers.notify(sandbox);
    Ok(())
}

/// Returns false if the guest cannot be reached for now.
async fn delete_in_guest(project: &ProjectControl, container: &Container) -> Result<bool> {
    use aenv_sandbox::Error::{Full, QuotaFull};
    match async { Guest::resuming(project, container).await?.act(&Action::Remove).await }.await {
        Err(Error::Unavailable(_) | Error::NoRoom(_) | Error::Sandbox(Full | QuotaFull(_))) => Ok(false),
        outcome => outcome.map(|_| true),
    }
}

/// docker-py asks for the log, removes the container, and only then reads the reply. The log is in the guest.
async fn wait_for_readers(project: &ProjectControl, sandbox: &SandboxId, time: Duration) {
    let began = Instant::now();
    while has_open_calls(project, sandbox).await && began.elapsed() < time {
        tokio::time::sleep((began.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(500)))
            .await;
    }
}

pub(super) async fn has_open_calls(project: &ProjectControl, sandbox: &SandboxId) -> bool {
    let calls = project.sandboxes.agent_if_running(sandbox).await.ok().flatten().map(|agent| agent.calls());
    calls.is_some_and(|calls| calls.last().is_some() && calls.quiet_for().is_none())
}

pub(super) async fn end_sandbox(project: &ProjectControl, id: &SandboxId) -> Result<()> {
    use aenv_sandbox::Error::{Ended, Interrupted, NotFound};
    match project.sandboxes.kill(id).await {
        Ok(()) | Err(Ended(..) | NotFound(_) | Interrupted(_)) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
