//! Resuming a sandbox, on its own node or, if it has none, on the node that suits it best.

use std::time::Duration;

use aenv_machine::PhaseTimer;
use aenv_sandbox::Connected;
use aenv_types::{Keep, SandboxId};
use jiff::Timestamp;

use crate::{Call, ProjectControl, Reply, Result};

#[derive(Clone, Copy)]
pub struct Resume {
    /// The sandbox then runs for at least this long.
    pub timeout: Duration,
    /// Whether a paused sandbox runs for the time that it had left, if that is longer.
    pub keeps_time_left: bool,
    /// With `DiskOnly`, a paused sandbox starts from its disk alone.
    pub keep: Keep,
    /// Whether a sandbox that already runs is refused.
    pub must_be_paused: bool,
}

pub async fn resume(
    project: &ProjectControl,
    id: &SandboxId,
    Resume { timeout, keeps_time_left, keep, must_be_paused }: Resume,
    call: Call,
) -> Result<Reply<(Connected, PhaseTimer)>> {
    let route = project.route(&call);
    let attempt = || async {
        let mut timer = PhaseTimer::start();
        let sandbox = project.sandboxes.get(id).await?;
        // In a cluster, a paused sandbox that is whole in the store has no owner, so this places it like a new one.
        if let Some(node) = route.node_for(&sandbox, true).await {
            return route.forward(&node, &call).await;
        }
        timer.end("catalog");
        let left =
            sandbox.time_left(Timestamp::now()).filter(|_| keeps_time_left && sandbox.state.is_paused());
        let timeout = timeout.max(left.unwrap_or_default());

        // The restore claims the sandbox in the catalog. If another node was quicker, this attempt is misrouted, and
        // the next one finds that node as the owner.
        let connected = if must_be_paused {
            let sandbox = project.sandboxes.resume(id, timeout, keep, &mut timer).await?;
            Connected { sandbox, was_restored: true }
        } else {
            project.sandboxes.connect(id, timeout, keep, &mut timer).await?
        };
        Ok(Reply::Done((connected, timer)))
    };
    route.retry(&call, attempt).await
}
