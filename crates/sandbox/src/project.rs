//! What a client does with its project's sandboxes on this node, as commands to the tasks that own them.

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::record::Event;
use aenv_catalog::{Demand, ProjectCatalog};
use aenv_machine::{Addition, Agent, Machines, PhaseTimer, Source, check_shape};
use aenv_types::{
    COMPOSE_PROJECT_KEY, CONTAINER_KEY, Egress, Holder, Keep, ManifestId, OnTimeout, Retention, Sandbox,
    SandboxId, ServiceEnv, Settings, Shape, Size, Snapshot, State, Template, random_hex,
};
use anyhow::Context as _;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::command::{Command, Outcome};
use crate::error::{Error, Result};
use crate::lifecycle::{Checkpoint, Input, NewSandbox};
use crate::limits::check_settings;
use crate::machines::MachineProvider;
use crate::quota;
use crate::recorder::{CommandLog, Recorder};
use crate::registry::Registry;

/// One project's sandboxes. Through it, no other project's can be seen.
#[derive(Clone)]
pub struct ProjectSandboxes {
    registry: Arc<Registry>,
    machines: Arc<Machines>,
    catalog: ProjectCatalog,
    recorder: Arc<Recorder>,
    /// A sandbox that is known to be this project's.
    known: Option<SandboxId>,
}

pub struct Connected {
    pub sandbox: Sandbox,
    pub was_restored: bool,
}

/// All that a node needs to start a copy of a sandbox.
#[derive(Clone, Serialize, Deserialize)]
pub struct ForkPoint {
    manifest: ManifestId,
    pub captured: Snapshot,
    pub settings: Settings,
}

pub fn name_of_fork(name: &str, fork: &SandboxId) -> String {
    format!("{}-{}", &name[..name.floor_char_boundary(200)], &fork.as_str()[..12])
}

impl ProjectSandboxes {
    pub(crate) fn new(
        registry: Arc<Registry>,
        machines: Arc<Machines>,
        catalog: ProjectCatalog,
        recorder: Arc<Recorder>,
    ) -> Self {
        Self { registry, machines, catalog, recorder, known: None }
    }

    /// For a caller that has just read `sandbox`. Commands for it then need no query to see whose it is.
    #[must_use]
    pub fn knowing(&self, sandbox: &Sandbox) -> Self {
        Self {
            known: (sandbox.project == *self.catalog.project()).then(|| sandbox.id.clone()),
            ..self.clone()
        }
    }

    pub(crate) fn catalog(&self) -> &ProjectCatalog {
        &self.catalog
    }

    pub(crate) fn recorder(&self) -> &Arc<Recorder> {
        &self.recorder
    }

    /// `agent` is the sandbox's.
    pub fn command_log(&self, id: &SandboxId, agent: &Agent) -> CommandLog {
        CommandLog::new(self.recorder.clone(), self.catalog.project().clone(), id.clone(), agent)
    }

    /// Adds to the sandbox's record. When this returns, any node can read the events.
    pub async fn add_events(&self, id: &SandboxId, events: impl IntoIterator<Item = Event>) {
        events.into_iter().for_each(|event| self.recorder.add_event((self.catalog.project(), id), &event));
        self.recorder.flush_for_peers(id).await;
    }

    pub async fn create(
        &self,
        id: SandboxId,
        template: &ManifestId,
        source: Source,
        settings: Settings,
        timeout: Duration,
        timer: &mut PhaseTimer,
    ) -> Result<Sandbox> {
        check_settings(&settings, &source.snapshot)?;
        timer.end("store");
        self.start(self.new_sandbox(id, template.clone(), source, settings, timeout), timer).await
    }

    fn new_sandbox(
        &self,
        id: SandboxId,
        manifest: ManifestId,
        source: Source,
        settings: Settings,
        timeout: Duration,
    ) -> NewSandbox {
        NewSandbox {
            id,
            project: self.catalog.project().clone(),
            access_token: random_hex(32),
            traffic_token: settings.ingress.is_private.then(|| random_hex(32)),
            differs_from_template: source.is_derived,
            settings,
            manifest,
            source,
            timeout,
        }
    }

    async fn start(&self, new: NewSandbox, timer: &mut PhaseTimer) -> Result<Sandbox> {
        self.machines.check_not_draining()?;
        let id = new.id.clone();
        let reservation = quota::admit(&self.catalog, &id, Demand::NewSandbox(new.settings.shape)).await?;
        timer.end("queue");
        let create = Command::Create(new.into(), Box::new(reservation));
        Ok(self.registry.send(&id, create).await?.timed(timer).sandbox)
    }

    pub async fn get(&self, id: &SandboxId) -> Result<Sandbox> {
        match self.catalog.sandbox(id).await? {
            Some(sandbox) => Ok(sandbox),
            None => Err(Error::missing(id, self.catalog.ended(id).await)),
        }
    }

    /// With [`Keep::DiskOnly`], a sandbox that was paused with its memory starts as after a power cut.
    pub async fn connect(
        &self,
        id: &SandboxId,
        timeout: Duration,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<Connected> {
        let Outcome { sandbox, was_restored, .. } =
            self.apply(id, Input::Connect(timeout, keep)).await?.timed(timer);
        Ok(Connected { sandbox, was_restored })
    }

    /// Unlike [`Self::connect`], refuses a sandbox that runs.
    pub async fn resume(
        &self,
        id: &SandboxId,
        timeout: Duration,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<Sandbox> {
        Ok(self.apply(id, Input::Resume(timeout, keep)).await?.timed(timer).sandbox)
    }

    pub async fn set_timeout(&self, id: &SandboxId, timeout: Duration) -> Result<()> {
        self.apply(id, Input::SetTimeout(timeout)).await.map(drop)
    }

    /// Unlike [`Self::set_timeout`], never brings the deadline closer.
    pub async fn extend(&self, id: &SandboxId, timeout: Duration) -> Result<()> {
        self.apply(id, Input::Extend(timeout)).await.map(drop)
    }

    /// When this returns, the connections that the new rules forbid are cut.
    pub async fn set_egress(&self, id: &SandboxId, egress: Egress) -> Result<()> {
        self.send(id, Command::SetEgress(egress)).await.map(drop)
    }

    /// Gives a sandbox another image, which stays with its snapshots and forks.
    pub async fn join(&self, id: &SandboxId, addition: Addition) -> Result<()> {
        self.send(id, Command::Join(addition)).await.map(drop)
    }

    /// Starts a running sandbox anew from its disk alone, in another size. After a failure it is paused, in its old size.
    pub async fn resize(&self, id: &SandboxId, shape: Shape, timeout: Duration) -> Result<()> {
        check_shape(shape)?;
        let old = self.get(id).await?.settings.shape;
        let set = |shape| self.send(id, Command::Configure(Box::new(move |settings| settings.shape = shape)));
        self.pause(id, Keep::DiskOnly, &mut PhaseTimer::start()).await?;
        set(shape).await?;
        match self.apply(id, Input::Connect(timeout, Keep::DiskOnly)).await {
            Ok(_) => Ok(()),
            Err(error) => set(old).await.and(Err(error)),
        }
    }

    /// For a paused sandbox. A new `shape` needs a resume from its disk alone.
    pub async fn set_size(&self, id: &SandboxId, shape: Shape, size: Option<Size>) -> Result<()> {
        self.send(id, Command::Resize(shape, size)).await.map(drop)
    }

    pub async fn set_on_timeout(&self, id: &SandboxId, action: OnTimeout) -> Result<()> {
        self.send(id, Command::Configure(Box::new(move |settings| settings.on_timeout = action)))
            .await
            .map(drop)
    }

    pub async fn set_retention(&self, id: &SandboxId, time: Option<Duration>) -> Result<()> {
        let retention = time.map(|time| Retention { time, set_at: Timestamp::now() });
        self.send(id, Command::Configure(Box::new(move |settings| settings.retention = retention)))
            .await
            .map(drop)
    }

    pub async fn set_idle(&self, id: &SandboxId, time: Option<Duration>) -> Result<()> {
        self.send(id, Command::Configure(Box::new(move |settings| settings.idle = time))).await.map(drop)
    }

    pub async fn set_metadata(&self, id: &SandboxId, key: &'static str, value: String) -> Result<()> {
        let set = move |settings: &mut Settings| drop(settings.metadata.insert(key.into(), value));
        self.send(id, Command::Configure(Box::new(set))).await.map(drop)
    }

    pub async fn add_service_env(&self, id: &SandboxId, more: ServiceEnv) -> Result<()> {
        self.send(id, Command::Configure(Box::new(|settings| settings.service_env.extend(more))))
            .await
            .map(drop)
    }

    /// If the guest still has the service, it deletes that the next time that it is restored.
    pub async fn note_removed_service(&self, id: &SandboxId, key: String, is_in_guest: bool) -> Result<()> {
        let note = move |settings: &mut Settings| {
            settings.service_env.remove(&key);
            settings.removed_services.extend(is_in_guest.then_some(key));
        };
        self.send(id, Command::Configure(Box::new(note))).await.map(drop)
    }

    /// Does nothing if the guest has had a call within `time`.
    pub async fn pause_if_quiet(&self, id: &SandboxId, time: Duration) -> Result<()> {
        self.send(id, Command::IfQuiet(time, Input::Pause(Keep::Everything))).await.map(drop)
    }

    /// The agent of a sandbox that has a VM. Unlike [`Self::agent`], this wakes nothing.
    pub async fn agent_if_running(&self, id: &SandboxId) -> Result<Option<Agent>> {
        Ok(self.apply(id, Input::Look).await?.agent)
    }

    pub async fn pause(&self, id: &SandboxId, keep: Keep, timer: &mut PhaseTimer) -> Result<()> {
        self.capture(id, keep, Input::Pause(keep)).await.map(|outcome| drop(outcome.timed(timer)))
    }

    /// Fails if the sandbox runs and its agent does not answer.
    pub async fn check_health(&self, id: &SandboxId) -> Result<()> {
        match self.apply(id, Input::Look).await?.agent {
            Some(agent) => agent.health().await.map_err(|error| Error::Unresponsive(id.clone(), error)),
            None => Ok(()),
        }
    }

    pub async fn kill(&self, id: &SandboxId) -> Result<()> {
        self.apply(id, Input::Kill).await.map(drop)
    }

    /// The sandbox keeps its ID, tokens, settings and deadline. If it is paused, it stays so.
    pub async fn roll_back(
        &self,
        id: &SandboxId,
        target: Template,
        timer: &mut PhaseTimer,
    ) -> Result<Sandbox> {
        let snapshot = self.machines.manifest(&target.snapshot).await?;
        check_settings(&self.get(id).await?.settings, &snapshot)?;
        timer.end("store");
        if !target.service_env.is_empty() {
            let add = |settings: &mut Settings| {
                settings.service_env.extend(target.service_env);
                settings.service_names.extend(target.service_names);
            };
            self.send(id, Command::Configure(Box::new(add))).await?;
        }
        let checkpoint =
            Checkpoint { template: target.id, manifest: target.snapshot, memory: snapshot.memory };
        Ok(self.apply(id, Input::RollBack(checkpoint.into())).await?.timed(timer).sandbox)
    }

    /// Returns a snapshot that needs nothing of the sandbox. It has the variables that the sandbox was created with.
    pub async fn checkpoint(
        &self,
        id: &SandboxId,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<(Sandbox, Snapshot)> {
        let is_synced = keep == Keep::Everything && self.sync(id).await?;
        timer.end("guest");
        let Outcome { sandbox, snapshot, .. } =
            self.capture(id, keep, Input::Capture(keep)).await?.timed(timer);
        let mut snapshot = self.machines.manifest(&snapshot).await?.synced_if(is_synced);
        snapshot.image.defaults.env.extend(sandbox.settings.env.clone());
        Ok((sandbox, snapshot))
    }

    /// Has the guest write out its files, so that they can be read from a snapshot without running it. Says whether it did.
    async fn sync(&self, id: &SandboxId) -> Result<bool> {
        // Writing may need a read from the store, and a guest that waits for one cannot be captured.
        if self.machines.store().upload_error().is_some() {
            return Ok(false);
        }
        let Outcome { sandbox, mut agent, .. } = self.apply(id, Input::Look).await?;
        if matches!(sandbox.state, State::Asleep { .. }) {
            agent = self.apply(id, Input::Wake).await.ok().and_then(|outcome| outcome.agent);
        }
        let Some(agent) = agent else { return Ok(false) };
        Ok(agent.while_running(agent.sync()).await == Some(true))
    }

    /// A fork is this one capture, and then a [`Self::start_child`] for each copy.
    pub async fn fork_point(&self, id: &SandboxId, timer: &mut PhaseTimer) -> Result<ForkPoint> {
        let Outcome { sandbox, snapshot, .. } =
            self.apply(id, Input::Capture(Keep::Everything)).await?.timed(timer);
        // The fork point gets a GC root of its own, because the parent's may change before the children have theirs.
        let captured = self.machines.manifest(&snapshot).await?;
        let holder = Holder::Ended { at: std::time::SystemTime::now() };
        let manifest = self.machines.put_with_root(&captured, holder).context("store the fork point")?;
        timer.end("store");
        let settings = Settings { descent: Some(sandbox.as_parent()), ..sandbox.settings };
        Ok(ForkPoint { manifest, captured, settings })
    }

    pub async fn start_child(&self, point: ForkPoint, timeout: Duration) -> Result<Sandbox> {
        let ForkPoint { manifest, captured, mut settings } = point;
        let id = SandboxId::random();
        // The names of containers and of Compose projects are unique.
        let names = settings.metadata.iter_mut().filter(|_| settings.has_containers);
        for (_, name) in names.filter(|(key, _)| [CONTAINER_KEY, COMPOSE_PROJECT_KEY].contains(&key.as_str()))
        {
            *name = name_of_fork(name, &id);
        }
        let new = self.new_sandbox(id, manifest, captured.into(), settings, timeout);
        self.start(NewSandbox { differs_from_template: true, ..new }, &mut PhaseTimer::start()).await
    }

    /// A disk is whole without its memory only once the guest has written everything to it.
    async fn capture(&self, id: &SandboxId, keep: Keep, input: Input) -> Result<Outcome> {
        if keep == Keep::DiskOnly {
            self.apply(id, Input::Wake).await?;
            self.check_health(id).await?;
        }
        self.apply(id, input).await
    }

    pub(crate) fn can_advance_clock(&self) -> bool {
        self.machines.can_advance_clock()
    }

    pub(crate) async fn apply(&self, id: &SandboxId, input: Input) -> Result<Outcome> {
        self.send(id, Command::Apply(input)).await
    }

    pub async fn agent(&self, id: &SandboxId) -> Result<Agent> {
        Ok(self.running_agent(id).await?.1)
    }

    pub(crate) async fn running_agent(&self, id: &SandboxId) -> Result<(Sandbox, Agent)> {
        self.check_own(id).await?;
        self.registry.agent(id).await
    }

    pub(crate) async fn send(&self, id: &SandboxId, command: Command) -> Result<Outcome> {
        self.check_own(id).await?;
        self.registry.send(id, command).await
    }

    /// Every command for a sandbox that exists passes here. A sandbox never changes its project.
    async fn check_own(&self, id: &SandboxId) -> Result<()> {
        let runs_here =
            self.registry.running(id, |sandbox| sandbox.project == *self.catalog.project()) == Some(true);
        match runs_here || self.known.as_ref() == Some(id) || self.catalog.has_sandbox(id).await? {
            true => Ok(()),
            false => Err(Error::missing(id, self.catalog.ended(id).await)),
        }
    }
}
