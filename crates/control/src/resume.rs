//! Resuming a sandbox, on its own node or, if it has none, on the node that suits it best.

use std::time::Duration;

use aenv_api_types::Resources;
use aenv_cluster::Found;
use aenv_machine::PhaseTimer;
use aenv_sandbox::Connected;
use aenv_types::{Keep, OnTimeout, Sandbox, SandboxId, State};
use jiff::Timestamp;

use crate::size::resized;
use crate::{Call, Error, ProjectControl, Reply, Result};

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
    /// Those that are given replace the sandbox's.
    pub resources: Resources,
    /// Whether it pauses at its deadline from now on.
    pub auto_pause: Option<bool>,
}

pub async fn resume(
    project: &ProjectControl,
    id: &SandboxId,
    options: Resume,
    call: Call,
) -> Result<Reply<(Connected, PhaseTimer)>> {
    let Resume { timeout, keeps_time_left, keep, must_be_paused, .. } = options;
    let route = project.route(&call);
    let attempt = || async {
        let mut timer = PhaseTimer::start();
        let sandbox = match route.take_found() {
            Some(Found::Sandbox(sandbox)) if sandbox.id == *id => *sandbox,
            _ => project.sandboxes.get(id).await?,
        };
        // In a cluster, a paused sandbox that is whole in the store has no owner, so this places it like a new one.
        if let Some(node) = route.node_for(&sandbox, true).await {
            route.pass_on(sandbox.node.is_none().then(|| Found::Sandbox(sandbox.into())));
            return route.forward(&node, &call).await;
        }
        timer.end("catalog");
        let left =
            sandbox.time_left(Timestamp::now()).filter(|_| keeps_time_left && sandbox.state.is_paused());
        let timeout = timeout.max(left.unwrap_or_default());

        // The restore claims the sandbox in the catalog. If another node was quicker, this attempt is misrouted, and
        // the next one finds that node as the owner.
        let was_resized = resize(project, &sandbox, options).await?;
        let sandboxes = project.sandboxes.knowing(&sandbox);
        let connected = if must_be_paused {
            let resumed = sandboxes.resume(id, timeout, keep, &mut timer).await;
            resumed.map(|sandbox| Connected { sandbox, was_restored: true })
        } else {
            sandboxes.connect(id, timeout, keep, &mut timer).await
        };
        if connected.is_err() && was_resized {
            // This is refused if another request has resumed it in the new size.
            let _ = project.sandboxes.set_size(id, sandbox.settings.shape, sandbox.settings.size).await;
        }
        let mut connected = connected?;
        let on_timeout = &mut connected.sandbox.settings.on_timeout;
        if let Some(pauses) = options.auto_pause.filter(|pauses| *pauses == (*on_timeout == OnTimeout::Kill))
        {
            *on_timeout = if pauses { OnTimeout::Pause } else { OnTimeout::Kill };
            project.sandboxes.set_on_timeout(id, *on_timeout).await?;
        }
        Ok(Reply::Done((connected, timer)))
    };
    route.retry(&call, attempt).await
}

/// Returns whether the sandbox has another size now.
async fn resize(
    project: &ProjectControl,
    sandbox: &Sandbox,
    Resume { resources, keep, .. }: Resume,
) -> Result<bool> {
    let old = (sandbox.settings.shape, sandbox.settings.size);
    let (shape, size) = resized(resources, old)?;
    let has_memory =
        keep == Keep::Everything && !matches!(sandbox.state, State::Paused { kept: Keep::DiskOnly, .. });
    let refuse = |message: &str| Err(Error::Invalid(message.into()));
    if (shape, size) == old {
        return Ok(false);
    } else if shape.disk_mib != old.0.disk_mib {
        return refuse("a sandbox's disk cannot be resized: leave diskSizeMB out");
    } else if !sandbox.state.is_paused() {
        return refuse("a sandbox that runs cannot be resized: pause it first");
    } else if has_memory && size.is_none() {
        return refuse(
            "its memory fits only its present size: resume it with memory=false, or build its template with \
             maxCpuCount and maxMemoryMB",
        );
    }
    project.sandboxes.set_size(&sandbox.id, shape, size).await?;
    Ok(true)
}
