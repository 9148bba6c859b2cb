//! Starting and stopping containers. All but [`wait`] run on the node that has the container's sandbox.

use std::time::Duration;

use aenv_api_types::docker::PublishedPort;
use aenv_guest_protocol::container::{Action, Outcome, Status, Stop};
use aenv_types::State::Parked;

use super::events::Event;
use super::guest::Guest;
use super::lookup::{long_id, row_of, why_gone};
use super::record::Container;
use super::{groups, status, volumes, watchers};
use crate::{Error, ProjectControl, Result};

pub(super) const KILL: Stop = Stop { signal: 9, timeout: None };
/// A wait looks this often for the changes that another node or process has recorded.
const WAIT_INTERVAL: Duration = Duration::from_millis(500);

/// Returns false if it runs already. `ports` are those that the client's relay has opened for it.
pub async fn start(
    project: &ProjectControl,
    container: Container,
    ports: Vec<PublishedPort>,
) -> Result<bool> {
    if container.state() == super::State::Paused {
        return Err(Error::Conflict("cannot start a paused container, try unpause instead".into()));
    }
    let action = Action::Start(container.record.spec.clone().into(), container.status.starts);
    launch(project, container, ports, action).await
}

pub async fn restart(
    project: &ProjectControl,
    container: Container,
    stop: Stop,
    ports: Vec<PublishedPort>,
) -> Result<()> {
    let event = Event::of(&container, "restart");
    let action = Action::Restart(stop, container.record.spec.clone().into(), container.status.starts);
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
    // A create may start the sandbox anew in a larger size, but only while none of its containers runs.
    let _no_resize = project.control.containers.group(&container.sandbox.id).read_owned().await;
    let guest = Guest::resuming(project, &container).await?;
    if container.is_stopped() && container.is_service() {
        groups::check_start(project, &container).await?;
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
    let outcome = match &action {
        Action::Start(spec, _) if container.is_stopped() => guest.act_and_record(&action, spec).await?,
        Action::Restart(_, spec, _) => guest.act_and_record(&action, spec).await?,
        _ => guest.act(&action).await?,
    };
    // A guest answers at once only if it has more to tell than this outcome has.
    let is_all = !container.is_service() && !outcome.status.phase.is_stopped();
    watchers::ensure_watched(
        project,
        &container.sandbox.id,
        if is_all { outcome.status.revision } else { 0 },
    );
    status::record(project, container.id(), outcome.status.clone()).await?;
    Ok(outcome)
}

#[derive(Clone, Copy, PartialEq)]
pub enum WaitFor {
    NotRunning,
    NextExit,
    Removed,
}

/// Returns the exit code.
pub async fn wait(project: ProjectControl, container: Container, condition: WaitFor) -> Result<u8> {
    let id = &container.sandbox.id;
    let changes = project.control.containers.changes(id);
    let mut changes = changes.subscribe();
    loop {
        let Some(row) = row_of(&project, container.id()).await? else {
            return Err(why_gone(&project, id, &container.name).await);
        };
        let Status { phase, exits, exit_code, .. } = row.status;
        let has_exited = exits != container.status.exits
            || (!row.status.error.is_empty() && row.status != container.status);
        match (condition, row.name.and(row.sandbox)) {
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
