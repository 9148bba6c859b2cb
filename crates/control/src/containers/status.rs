//! Copies a guest's status into the catalog, and announces what has changed.

use aenv_guest_protocol::container::{Phase, Status, Statuses};
use aenv_types::{Id, SandboxId};

use super::events::Event;
use super::lookup::{in_sandbox, row_of, whole};
use super::record::Container;
use super::volumes;
use crate::{ProjectControl, Result};

/// Returns the sandbox's containers.
pub(super) async fn record_all(
    project: &ProjectControl,
    sandbox: &SandboxId,
    reported: &Statuses,
) -> Result<Vec<Container>> {
    let mut containers = Vec::new();
    for container in in_sandbox(project, sandbox).await? {
        let status = reported.of(&container.record.spec.key);
        match is_news(&container.status, &following(&container.status, status.clone())) {
            true => containers.extend(record(project, container.id(), status).await?),
            false => containers.push(container),
        }
    }
    Ok(containers)
}

fn is_news(old: &Status, new: &Status) -> bool {
    new.revision > old.revision && Status { revision: old.revision, ..new.clone() } != *old
}

/// Takes `reported` unless the catalog knows of a later status. Returns the container, unless it is gone.
pub(super) async fn record(project: &ProjectControl, id: &Id, reported: Status) -> Result<Option<Container>> {
    let watchers = &project.control.containers;
    let _turn = watchers.turn(id).await;
    loop {
        let Some(old) = row_of(project, id).await?.and_then(whole) else { return Ok(None) };
        let new = following(&old.status, reported.clone());
        if !is_news(&old.status, &new) {
            return Ok(Some(old));
        }
        // Whoever learns of the stop may start another container with the same volumes.
        if new.phase.is_stopped() && new.exits > old.status.exits {
            volumes::save(project, &old).await?;
        }
        if project
            .records
            .catalog
            .replace_container_status(id, old.status.revision, (new.revision, &new))
            .await?
        {
            let container = Container { status: new, ..old.clone() };
            announce_changes(project, &old.status, &container);
            watchers.notify(&old.sandbox.id);
            return Ok(Some(container));
        }
    }
}

/// A guest that was resumed without its memory knows of no run. Docker reports the same after a power cut.
fn following(old: &Status, reported: Status) -> Status {
    let revision = reported.revision;
    match reported {
        Status { starts: 0, exit_code: 0, .. } if old.phase == Phase::Exited => {
            Status { revision, ..old.clone() }
        }
        Status { starts: 0, exit_code: 0, .. } if !old.phase.is_stopped() => Status {
            revision,
            phase: Phase::Exited,
            exits: old.starts,
            pid: 0,
            exit_code: u8::MAX,
            ..old.clone()
        },
        _ => reported,
    }
}

fn announce_changes(project: &ProjectControl, old: &Status, container: &Container) {
    let new = &container.status;
    let event = |action: &str| Event::of(container, action);
    let health = |status: &Status| status.health.as_ref().and_then(|health| health.is_healthy);
    let has_exited = new.exits > old.exits;
    let announce_exit = || {
        if new.is_oom_killed {
            event("oom").announce(project);
        }
        event("die").with("exitCode", new.exit_code).announce(project);
    };
    // A quick run shows as one change, which has both a start and an exit.
    let has_exited_first = has_exited && old.starts > old.exits;
    if has_exited_first {
        announce_exit();
    }
    if new.starts > old.starts {
        event("start").announce(project);
    }
    if has_exited && !has_exited_first {
        announce_exit();
    }
    match (old.phase, new.phase, health(new)) {
        (Phase::Running, Phase::Frozen, _) => event("pause").announce(project),
        (Phase::Frozen, Phase::Running, _) => event("unpause").announce(project),
        (_, Phase::Running, Some(is_healthy)) if health(old) != health(new) => {
            event(if is_healthy { "health_status: healthy" } else { "health_status: unhealthy" })
                .announce(project);
        }
        _ => {}
    }
}
