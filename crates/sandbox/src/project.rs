//! What a client does with its project's sandboxes, as orders to the tasks that own them.

use std::time::Duration;

use aenv_catalog::{Demand, ProjectCatalog};
use aenv_types::{
    Egress, GcRoot, Holder, Id, Keep, Project, Sandbox, Settings, Snapshot, State, Template, random_hex,
};
use anyhow::Context as _;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::additions::{self, Addition};
use crate::ending::missing;
use crate::lifecycle::{Request, Step};
use crate::limits::check_settings;
use crate::orders::{Order, Outcome, Source};
use crate::{Agent, Error, PhaseTimer, Result, Sandboxes, quota};

/// One project's sandboxes. To it, no other's exist.
#[derive(Clone)]
pub struct ProjectSandboxes {
    all: Sandboxes,
    catalog: ProjectCatalog,
}

pub struct Connected {
    pub sandbox: Sandbox,
    pub was_restored: bool,
}

/// All that a node needs to start a copy of a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct ForkPoint {
    manifest: Id,
    pub captured: Snapshot,
    settings: Settings,
}

impl Sandboxes {
    pub fn of(&self, project: &Project) -> ProjectSandboxes {
        ProjectSandboxes { all: self.clone(), catalog: self.context.catalog.of(project) }
    }
}

impl ProjectSandboxes {
    /// `template` is a manifest.
    pub async fn create(
        &self,
        (template, additions): (&Id, Vec<Addition>),
        settings: Settings,
        timeout: Duration,
        timer: &mut PhaseTimer,
    ) -> Result<Sandbox> {
        let node = &self.all.context.node;
        let (is_plain, blend) = (additions.is_empty(), additions::name_of(template, &additions));
        let captured = additions::stack(node.manifest(template).await?, additions)?;
        check_settings(&settings, &captured)?;
        timer.end("store");
        // Its template alone would lack the additions.
        let fallback = |manifest: &Id| (!is_plain).then(|| manifest.clone());
        if captured.memory.is_some() {
            return self.start(template, captured, settings, None, timeout, timer).await;
        }
        if let Some((manifest, warm)) = node.warm.find(&blend, settings.shape) {
            let sandbox =
                self.start(&manifest, warm.clone(), settings, fallback(&manifest), timeout, timer).await?;
            node.want_standby(manifest, warm);
            return Ok(sandbox);
        }
        let cold = Snapshot { shape: settings.shape, ..captured };
        let manifest = if is_plain {
            template.clone()
        } else {
            node.store.put_manifest(&cold).context("store the manifest")?
        };
        let sandbox =
            self.start(&manifest, cold.clone(), settings, fallback(&manifest), timeout, timer).await?;
        if node.warm.has_become_hot(&blend, cold.shape) && !self.all.is_closing() {
            self.all.actors.spawn(node.clone().warm_up(blend, cold));
        }
        Ok(sandbox)
    }

    async fn start(
        &self,
        snapshot: &Id,
        captured: Snapshot,
        settings: Settings,
        fallback: Option<Id>,
        timeout: Duration,
        timer: &mut PhaseTimer,
    ) -> Result<Sandbox> {
        self.all.context.node.refuse_if_draining()?;
        let fresh = Id::random();
        let reservation = quota::admit(&self.catalog, &fresh, Demand::NewSandbox(settings.shape)).await?;
        timer.end("queue");
        let standby = self.all.context.node.take_standby(snapshot).await;
        let (id, now) = (standby.as_ref().map_or(fresh, |it| it.id.clone()), Timestamp::now());
        let sandbox = Sandbox {
            id: id.clone(),
            project: self.catalog.project().clone(),
            snapshot: snapshot.clone(),
            state: State::Paused { since: now, kept: Keep::Everything },
            access_token: random_hex(32),
            traffic_token: settings.ingress.is_private.then(|| random_hex(32)),
            history: Vec::new(),
            captures: Default::default(),
            fault: None,
            fallbacks: fallback.into_iter().collect(),
            rolled_back: None,
            node: None,
            started_at: now,
            settings,
        };
        let source = standby.map_or(Source::Snapshot(captured), Source::Standby);
        let create = Order::Create(Box::new((sandbox, source, reservation)), timeout);
        Ok(self.all.order(&id, create).await?.timed(timer).sandbox)
    }

    pub async fn get(&self, id: &Id) -> Result<Sandbox> {
        match self.catalog.sandbox(id).await? {
            Some(sandbox) => Ok(sandbox),
            None => Err(missing(id, self.catalog.ended(id).await)),
        }
    }

    /// From its disk alone, a sandbox that was paused with its memory starts as after a power cut.
    pub async fn connect(
        &self,
        id: &Id,
        timeout: Duration,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<Connected> {
        let Outcome { sandbox, step, .. } =
            self.apply(id, Request::Connect(timeout, keep)).await?.timed(timer);
        Ok(Connected { sandbox, was_restored: matches!(step, Step::Restore { .. }) })
    }

    /// Unlike [`Self::connect`], refuses a sandbox that runs.
    pub async fn resume(
        &self,
        id: &Id,
        timeout: Duration,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<Sandbox> {
        Ok(self.apply(id, Request::Resume(timeout, keep)).await?.timed(timer).sandbox)
    }

    pub async fn set_timeout(&self, id: &Id, timeout: Duration) -> Result<()> {
        self.apply(id, Request::SetTimeout(timeout)).await.map(drop)
    }

    /// Unlike [`Self::set_timeout`], never brings the deadline closer.
    pub async fn extend(&self, id: &Id, timeout: Duration) -> Result<()> {
        self.apply(id, Request::Extend(timeout)).await.map(drop)
    }

    /// When this returns, the connections that the new rules forbid are cut.
    pub async fn set_egress(&self, id: &Id, egress: Egress) -> Result<()> {
        self.order(id, Order::SetEgress(egress)).await.map(drop)
    }

    pub async fn set_retention(&self, id: &Id, time: Option<Duration>) -> Result<()> {
        self.order(id, Order::SetRetention(time)).await.map(drop)
    }

    pub async fn set_idle(&self, id: &Id, time: Option<Duration>) -> Result<()> {
        self.order(id, Order::SetIdle(time)).await.map(drop)
    }

    pub async fn pause(&self, id: &Id, keep: Keep, timer: &mut PhaseTimer) -> Result<()> {
        self.capture(id, keep, Request::Pause(keep)).await.map(|outcome| drop(outcome.timed(timer)))
    }

    /// Fails if the sandbox runs and its agent does not answer.
    pub async fn check_health(&self, id: &Id) -> Result<()> {
        match self.apply(id, Request::Look).await?.agent {
            Some(agent) => agent.health().await.map_err(|error| Error::Unresponsive(id.clone(), error)),
            None => Ok(()),
        }
    }

    pub async fn kill(&self, id: &Id) -> Result<()> {
        self.apply(id, Request::Kill).await.map(drop)
    }

    /// Back in place, with its ID, tokens, settings and deadline. One that is paused stays so.
    pub async fn roll_back(&self, id: &Id, target: Template, timer: &mut PhaseTimer) -> Result<Sandbox> {
        let snapshot = self.all.context.node.manifest(&target.snapshot).await?;
        check_settings(&self.get(id).await?.settings, &snapshot)?;
        timer.end("store");
        Ok(self.order(id, Order::RollBack(Box::new((target, snapshot)))).await?.timed(timer).sandbox)
    }

    /// Returns a manifest that stands without the sandbox, with the variables that it was created with.
    pub async fn checkpoint(
        &self,
        id: &Id,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<(Sandbox, Snapshot)> {
        let is_synced = keep == Keep::Everything && self.sync(id).await?;
        timer.end("guest");
        let Outcome { sandbox, snapshot, .. } =
            self.capture(id, keep, Request::Capture(keep)).await?.timed(timer);
        let mut snapshot = self.all.context.node.manifest(&snapshot).await?.synced_if(is_synced);
        snapshot.image.defaults.env.extend(sandbox.settings.env.clone());
        Ok((sandbox, snapshot))
    }

    /// So that a snapshot's files can be read without running it. Says whether it could.
    async fn sync(&self, id: &Id) -> Result<bool> {
        // Writing may need a read from the store, and a guest that waits for one cannot be captured.
        if self.all.context.node.store.trouble().is_some() {
            return Ok(false);
        }
        let Outcome { sandbox, mut agent, .. } = self.apply(id, Request::Look).await?;
        if matches!(sandbox.state, State::Asleep { .. }) {
            agent = self.apply(id, Request::Unpark).await.ok().and_then(|outcome| outcome.agent);
        }
        let Some(agent) = agent else { return Ok(false) };
        Ok(agent.while_running(agent.sync()).await == Some(true))
    }

    /// A fork is this one capture, and then a [`Self::start_child`] for each copy.
    pub async fn fork_point(&self, id: &Id, timer: &mut PhaseTimer) -> Result<ForkPoint> {
        let Outcome { sandbox, snapshot, .. } =
            self.apply(id, Request::Capture(Keep::Everything)).await?.timed(timer);
        // A root of its own, since the parent's may move on before the children have theirs.
        let node = &self.all.context.node;
        let captured = node.manifest(&snapshot).await?;
        let point = node.store.put_manifest(&captured).context("store the manifest")?;
        let root = GcRoot {
            manifests: vec![point.clone()],
            holder: Holder::Ended { at: std::time::SystemTime::now() },
        };
        node.store.put_root(&point, &root).context("store the fork point")?;
        timer.end("store");
        let settings = Settings { descent: Some(sandbox.as_parent()), ..sandbox.settings };
        Ok(ForkPoint { manifest: point, captured, settings })
    }

    pub async fn start_child(&self, point: ForkPoint, timeout: Duration) -> Result<Sandbox> {
        let ForkPoint { manifest, captured, settings } = point;
        self.start(&manifest, captured, settings, Some(manifest.clone()), timeout, &mut PhaseTimer::start())
            .await
    }

    /// A disk is whole without its memory only once the guest has written everything to it.
    async fn capture(&self, id: &Id, keep: Keep, request: Request) -> Result<Outcome> {
        if keep == Keep::DiskOnly {
            self.apply(id, Request::Unpark).await?;
            self.check_health(id).await?;
        }
        self.apply(id, request).await
    }

    pub(crate) async fn apply(&self, id: &Id, request: Request) -> Result<Outcome> {
        self.order(id, Order::Apply(request)).await
    }

    pub(crate) async fn agent(&self, id: &Id) -> Result<Agent> {
        self.check_own(id).await?;
        self.all.agent(id).await
    }

    async fn order(&self, id: &Id, order: Order) -> Result<Outcome> {
        self.check_own(id).await?;
        self.all.order(id, order).await
    }

    /// Every order for a sandbox that exists passes here. A sandbox never changes its project.
    async fn check_own(&self, id: &Id) -> Result<()> {
        match self.catalog.has_sandbox(id).await? {
            true => Ok(()),
            false => Err(missing(id, self.catalog.ended(id).await)),
        }
    }
}
