//! Starting, stopping and removing containers. All but [`wait`] run on the node that has the container's sandbox.

use std::time::{Duration, Instant};

use aenv_api_types::docker::PublishedPort;
use aenv_guest_protocol::container::{Action, Outcome, Phase, Status, Stop};
use aenv_types::State::Parked;

use super::events::Event;
use super::guest::Guest;
use super::lookup::{find_row, long_id, row_of, why_gone};
use super::record::{Container, Record};
use super::{resources, status, volumes, watchers};
use crate::{Error, ProjectControl, Result, detached};

const KILL: Stop = Stop { signal: 9, timeout: None };
/// A wait looks this often for the changes that another node or process has recorded.
const WAIT_INTERVAL: Duration = Duration::from_millis(500);
const READERS_TIMEOUT: Duration = Duration::from_secs(30);

/// Returns false if it runs already. `ports` are those that the client's relay has opened for it.
pub async fn start(
    project: &ProjectControl,
    container: Container,
    ports: Vec<PublishedPort>,
) -> Result<bool> {
    if container.state() == super::State::Paused {
        return Err(Error::Conflict("cannot start a paused container, try unpause instead".into()));
    }
    let action = Action::Start(container.record.spec.clone().into());
    launch(project, container, ports, action).await
}

pub async fn restart(
    project: &ProjectControl,
    container: Container,
    stop: Stop,
    ports: Vec<PublishedPort>,
) -> Result<()> {
    let event = Event::of(&container, "restart");
    let action = Action::Restart(stop, container.record.spec.clone().into());
    launch(project, container, ports, action).await?;
    Event { time: jiff::Timestamp::now(), ..event }.announce(project);
    Ok(())
}

async fn launch(
    project: &ProjectControl,
    mut container: Container,
    ports: Vec<PublishedPort>,
    action: Action,
) -> Result<bool> {
    let guest = Guest::resuming(project, &container).await?;
    if container.is_stopped() {
        resources::claim_networks(project, &container).await?;
        volumes::claim_and_load(project, &container, &guest).await?;
    }
    if container.record.ports != ports && (container.is_stopped() || !ports.is_empty()) {
        container.record.ports = ports;
        project.records.catalog.update_container(container.id(), &container.record).await?;
    }
    let Outcome { status, has_acted } = act(project, &container, &guest, action).await?;
    if status.error.is_empty() || !has_acted {
        return Ok(has_acted);
    }
    let context = "failed to create task for container: OCI runtime create failed";
    Err(Error::Invalid(format!("{context}: {}", status.error)))
}

/// Returns false if it had stopped already.
pub async fn stop(project: &ProjectControl, container: Container, stop: Stop) -> Result<bool> {
    if container.is_stopped() {
        return Ok(false);
    }
    let guest = Guest::resuming(project, &container).await?;
    Event::of(&container, "kill").with("signal", stop.signal).announce(project);
    let has_acted = act(project, &container, &guest, Action::Stop(stop)).await?.has_acted;
    Event::of(&container, "stop").announce(project);
    Ok(has_acted)
}

/// After `SIGKILL`, this waits for the exit.
pub async fn kill(project: &ProjectControl, container: Container, signal: i32) -> Result<()> {
    let action = if signal == KILL.signal { Action::Stop(KILL) } else { Action::Signal(signal) };
    if !container.is_stopped() {
        let guest = Guest::resuming(project, &container).await?;
        Event::of(&container, "kill").with("signal", signal).announce(project);
        if act(project, &container, &guest, action).await?.has_acted {
            return Ok(());
        }
    }
    let id = long_id(container.id());
    Err(Error::Conflict(format!("cannot kill container: {}: container {id} is not running", container.name)))
}

/// Freezes or thaws the container's processes. Thawing also resumes a sandbox that was paused by other means.
pub async fn freeze(project: &ProjectControl, container: Container, is_frozen: bool) -> Result<()> {
    let conflict = |state| Err(Error::Conflict(format!("Container {} is {state}", long_id(container.id()))));
    match (is_frozen, container.state() == super::State::Paused) {
        (true, _) if container.is_stopped() => Err(container.not_running()),
        (true, true) => conflict("already paused"),
        (false, false) => conflict("not paused"),
        _ => {
            let guest = Guest::resuming(project, &container).await?;
            act(project, &container, &guest, Action::Freeze(is_frozen)).await.map(drop)
        }
    }
}

async fn act(
    project: &ProjectControl,
    container: &Container,
    guest: &Guest,
    action: Action,
) -> Result<Outcome> {
    let outcome = guest.act(&action).await?;
    watchers::ensure_watched(project, container.id());
    status::record(project, container.id(), outcome.status.clone()).await?;
    Ok(outcome)
}

/// This also clears away a container whose sandbox was lost.
pub async fn remove(project: &ProjectControl, name: &str, force: bool) -> Result<()> {
    let row = find_row(project, name).await?;
    let (Some(name), Some(sandbox)) = (row.name, row.sandbox) else {
        return project
            .records
            .catalog
            .remove_container(&row.id, &Record::default())
            .await
            .map(drop)
            .map_err(Error::from);
    };
    let container = Container { name, record: row.record, status: row.status, sandbox };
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
        } else if container.status.phase == Phase::Exited {
            wait_for_readers(&project, &container).await;
        }
        destroy(&project, &container).await
    })
    .await
}

/// docker-py asks for the log, removes the container, and only then reads the reply. The log is in the guest.
async fn wait_for_readers(project: &ProjectControl, container: &Container) {
    let Ok(Some(agent)) = project.sandboxes.agent_if_running(container.id()).await else { return };
    let calls = agent.calls();
    drop(agent);
    let began = Instant::now();
    while calls.last().is_some() && calls.quiet_for().is_none() && began.elapsed() < READERS_TIMEOUT {
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

/// The guest is asked only if it has volumes to save, so that no guest can keep its container from being removed.
async fn end_by_force(project: &ProjectControl, container: &Container) -> Result<()> {
    if !container.record.volumes.is_empty() {
        return kill(project, container.clone(), KILL.signal).await.or_else(|error| match error {
            Error::Conflict(_) => Ok(()),
            other => Err(other),
        });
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

pub(super) async fn destroy(project: &ProjectControl, container: &Container) -> Result<()> {
    use aenv_sandbox::Error::{Ended, Interrupted, NotFound};
    match project.sandboxes.kill(container.id()).await {
        Ok(()) | Err(Ended(..) | NotFound(_) | Interrupted(_)) => {}
        Err(error) => return Err(error.into()),
    }
    // The record goes, because its variables may be secret.
    if project.records.catalog.remove_container(container.id(), &Record::default()).await? {
        Event::of(container, "destroy").announce(project);
    }
    project.control.containers.notify(container.id());
    Ok(())
}

/// Call this before any sandbox is rolled back.
pub(crate) async fn note_rollback(project: &ProjectControl, id: &aenv_types::SandboxId) -> Result<()> {
    let Some(mut row) = row_of(project, id).await?.filter(|row| row.record.has_binds) else { return Ok(()) };
    row.record.rollbacks += 1;
    Ok(project.records.catalog.update_container(id, &row.record).await?)
}

#[derive(Clone, Copy, PartialEq)]
pub enum WaitFor {
    NotRunning,
    NextExit,
    Removed,
}

/// Returns the exit code.
pub async fn wait(project: ProjectControl, container: Container, condition: WaitFor) -> Result<u8> {
    let id = container.id();
    let changes = project.control.containers.changes(id);
    let mut changes = changes.subscribe();
    loop {
        let Some(row) = row_of(&project, id).await? else {
            return Err(why_gone(&project, id, &container.name).await);
        };
        let Status { phase, exits, exit_code, .. } = row.status;
        let has_exited = exits != container.status.exits
            || (!row.status.error.is_empty() && row.status != container.status);
        match (condition, row.sandbox) {
            (WaitFor::NotRunning, _) if phase.is_stopped() => return Ok(exit_code),
            (WaitFor::NextExit, _) if has_exited => return Ok(exit_code),
            (_, None) => {
                return match why_gone(&project, id, &container.name).await {
                    Error::NotFound(_) if phase.is_stopped() => Ok(exit_code),
                    Error::NotFound(_) => Err(Error::Lost(format!(
                        "the container {} has no result, because its sandbox was killed or ran out of time",
                        container.name
                    ))),
                    error => Err(error),
                };
            }
            // The server has restarted, and the container would not go on until a call came.
            (_, Some(sandbox)) if matches!(sandbox.state, Parked { .. }) && !phase.is_stopped() => {
                drop(project.sandboxes.agent(id).await)
            }
            _ => {}
        }
        let _ = tokio::time::timeout(WAIT_INTERVAL, changes.changed()).await;
    }
}
