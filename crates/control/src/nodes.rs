//! A cluster's nodes, and migrating sandboxes away from this one: capture here, restore there.

use std::time::{Duration, Instant};

use aenv_api_types::Drained;
use aenv_cluster::{Cluster, Member, Need};
use aenv_machine::Machines;
use aenv_sandbox::Error::{Elsewhere, Ended, Interrupted, NotFound};
use aenv_sandbox::Sandboxes;
use aenv_types::{NodeId, Sandbox, SandboxId, State};
use futures_util::{StreamExt, stream};

use crate::routing::router::{MAX_DECLINES, need_for};
use crate::upkeep::UPLOAD_TIMEOUT;
use crate::{Error, Result, peers};

/// A migrating sandbox is paused until it is uploaded, so more at once would only make each pause longer.
const MIGRATIONS_AT_ONCE: usize = 4;
/// How long a drain waits for the sandboxes that were still starting when it began.
const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Nodes<'a> {
    pub(crate) cluster: &'a Cluster,
    pub(crate) machines: &'a Machines,
    pub(crate) sandboxes: &'a Sandboxes,
}

impl Nodes<'_> {
    pub async fn list(&self) -> Result<Vec<Member>> {
        self.cluster.read_peers().await?;
        Ok(self.cluster.members())
    }

    /// Finds a node by its name, or else by the start of its ID. `self` names this node.
    pub(crate) async fn find(&self, name: &str) -> Result<Member> {
        let wanted = name.trim().to_ascii_lowercase();
        let wanted = if wanted == "self" { self.cluster.id().as_str() } else { &wanted };
        let has_name = |node: &Member| node.report.profile.name.eq_ignore_ascii_case(wanted);
        let (mut found, others): (Vec<_>, Vec<_>) = self.list().await?.into_iter().partition(has_name);
        if found.is_empty() && !wanted.is_empty() {
            found.extend(others.into_iter().filter(|node| node.id.as_str().starts_with(wanted)));
        }
        if found.len() > 1 {
            return Err(Error::Invalid(format!("{name:?} fits several nodes: give the whole ID")));
        }
        let missing = || Error::NotFound(format!("node {name:?} was not found: see `aenv node list`"));
        found.pop().ok_or_else(missing)
    }

    /// Moves a sandbox that this node owns to the node named `target`, with its memory.
    pub async fn migrate(&self, id: &SandboxId, target: &str) -> Result<()> {
        if target.trim().eq_ignore_ascii_case("self") {
            return Err(Error::Invalid(
                "any node may be the one that answers: give a node's ID or name".into(),
            ));
        }
        let target = self.find(target).await?;
        let sandbox = self.sandboxes.get(id).await?;
        let refuse = |why: String| Err(Error::Conflict(why));
        if matches!(sandbox.state, State::Paused { .. }) {
            return refuse(format!("sandbox {id} is paused, and will resume on any node: resume it first"));
        }
        if target.id == *self.cluster.id() {
            return Ok(self.sandboxes.wake(id).await?);
        }
        let name = &target.report.profile.name;
        let platform = &target.report.profile.platform;
        if let Some(own) = self.need_of(&sandbox).await.platform.filter(|own| !platform.can_restore(own)) {
            let theirs = platform.compared_to(&own);
            return refuse(format!("its memory is of {own}, and {name} runs {theirs}: choose another node"));
        }
        if !peers::has_room(self.cluster, &target.id).await {
            return refuse(format!("{name} is full, draining or out of reach: choose another node"));
        }
        self.sandboxes.migrate(id, &target.id).await?;
        self.wake_on(&target.id, id).await
    }

    pub async fn set_draining(&self, is_draining: bool) -> Result<()> {
        self.machines.set_draining(is_draining);
        Ok(self.cluster.announce().await?)
    }

    /// Migrates every sandbox away. If none fails, this node then has no data that the others lack.
    pub async fn drain(&self) -> Result<Drained> {
        self.set_draining(true).await?;
        let mut drained = Drained::default();
        let began = Instant::now();
        loop {
            let mut running = self.sandboxes.running_here();
            running.retain(|id| !drained.failed.contains_key(id.as_str()));
            if running.is_empty() {
                self.machines.store().flush(UPLOAD_TIMEOUT).await.map_err(Error::unavailable)?;
                if self.sandboxes.is_empty() || !drained.failed.is_empty() || began.elapsed() > START_TIMEOUT
                {
                    self.machines.pools().empty().await;
                    return Ok(drained);
                }
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let migrations =
                stream::iter(running).map(|id| async move { (self.migrate_away(&id).await, id) });
            for (outcome, id) in migrations.buffer_unordered(MIGRATIONS_AT_ONCE).collect::<Vec<_>>().await {
                match outcome {
                    Ok(has_moved) => drained.moved += usize::from(has_moved),
                    Err(error) => {
                        tracing::warn!("sandbox {id} did not move: {error}");
                        drained.failed.insert(id.to_string(), error.to_string());
                    }
                }
            }
        }
    }

    /// Moves a sandbox to any node that has room. Returns false if it no longer runs here.
    async fn migrate_away(&self, id: &SandboxId) -> Result<bool> {
        let Some(sandbox) = self.sandboxes.running(id) else { return Ok(false) };
        let need = Need { excluded: Some(self.cluster.id().clone()), ..self.need_of(&sandbox).await };
        for target in std::iter::from_fn(|| self.cluster.place(&need)).take(MAX_DECLINES.into()) {
            if peers::has_room(self.cluster, &target).await {
                return match self.sandboxes.migrate(id, &target).await {
                    Err(NotFound(_) | Ended(..) | Interrupted(_) | Elsewhere(_)) => Ok(false),
                    Err(error) => Err(error.into()),
                    Ok(()) => self.wake_on(&target, id).await.map(|()| true),
                };
            }
        }
        let platform = self.machines.platform();
        Err(Error::Unavailable(format!(
            "no other node that runs {platform} is ready and has room: see `aenv node list`, and then undrain or add one"
        )))
    }

    async fn need_of(&self, sandbox: &Sandbox) -> Need {
        let mut need = need_for(self.machines, &sandbox.snapshot).await;
        // A running sandbox's memory is about to be captured here, whatever it was restored from.
        if matches!(sandbox.state, State::Running { .. }) {
            need.platform = Some(self.machines.platform().clone());
        }
        need
    }

    async fn wake_on(&self, target: &NodeId, id: &SandboxId) -> Result<()> {
        peers::wake(self.cluster, target, id).await.map_err(|cause| {
            Error::Unavailable(format!(
                "sandbox {id} is stored, and sleeps until its next call: it did not wake: {cause}"
            ))
        })
    }
}
