//! Forking a sandbox: one capture, and then a restore for each child.

use std::sync::OnceLock;
use std::time::Duration;

use aenv_api_types::record::{Event, EventKind};
use aenv_cluster::Need;
use aenv_machine::PhaseTimer;
use aenv_sandbox::Error::{Busy, Full, QuotaFull};
use aenv_sandbox::ForkPoint;
use aenv_types::{Sandbox, SandboxId};
use futures_util::{StreamExt, stream};

use crate::peers::{self, NewChild};
use crate::routing::router::MAX_DECLINES;
use crate::{Error, ProjectControl, Result, containers};

const MAX_CHILDREN: usize = 256;
/// More would only wait, and might give up on memory that the earlier ones hold only while they start.
const CHILDREN_AT_ONCE: usize = 32;

/// Starts `count` copies of a sandbox that this node owns. Returns each child, or why it did not start.
pub async fn fork(
    project: &ProjectControl,
    id: &SandboxId,
    count: usize,
    timeout: Duration,
    timer: &mut PhaseTimer,
) -> Result<Vec<Result<Sandbox>>> {
    if !(1..=MAX_CHILDREN).contains(&count) {
        return Err(Error::Invalid(format!(
            "a count of {count} is out of range: ask for 1 to {MAX_CHILDREN}"
        )));
    }
    let point = project.sandboxes.fork_point(id, timer).await?;

    // Children share their parent's memory pages only on its node, so they start here for as long as there is room.
    let free_slots = project.control.machines.free_slots();
    // Once one child has waited for room in vain, the rest fail at once with the same message.
    let no_room = OnceLock::<String>::new();
    let start = async |number: usize| {
        if let Some(message) = no_room.get() {
            return Err(Error::NoRoom(message.clone()));
        }
        if number as u64 >= free_slots
            && let Some(child) = start_elsewhere(project, &point, timeout).await
        {
            return child;
        }
        match project.sandboxes.start_child(point.clone(), timeout).await {
            Err(error @ (Full | QuotaFull(_) | Busy(_))) => {
                no_room.get_or_init(|| error.to_string());
                Err(error.into())
            }
            child => Ok(child?),
        }
    };
    let containers = containers::to_fork(project, &point, id).await?;
    let start = async |number| {
        let child = start(number).await?;
        containers::add_forks(project, &containers, &child).await?;
        Ok(child)
    };
    let children: Vec<Result<Sandbox>> =
        stream::iter(0..count).map(start).buffered(CHILDREN_AT_ONCE).collect().await;
    let forked =
        |child: &Sandbox| Event::new(EventKind::Forked, format!("forked as {}", child.id)).about(&child.id);
    project.sandboxes.add_events(id, Vec::from_iter(children.iter().flatten().map(forked))).await;
    timer.end("children");
    Ok(children)
}

/// Returns `None` if no other node takes the child.
async fn start_elsewhere(
    project: &ProjectControl,
    point: &ForkPoint,
    timeout: Duration,
) -> Option<Result<Sandbox>> {
    let cluster = project.control.router.cluster()?;
    project.control.machines.store().flush(Duration::ZERO).await.ok()?;
    let need = Need { excluded: Some(cluster.id().clone()), ..Need::of(&point.captured) };
    let child = NewChild { project: project.records.project().clone(), point: point.clone(), timeout };
    for _ in 0..MAX_DECLINES {
        let node = cluster.place(&need)?;
        match peers::start_child(cluster, &node, &child).await {
            Err(Error::Declined(_)) => {}
            outcome => return Some(outcome.map(|child| Sandbox { node: Some(node), ..child })),
        }
    }
    None
}
