//! All of a node's sandboxes, whichever their project.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Catalog, History};
use aenv_image::Converter;
use aenv_machine::{Agent, Locks, Machines};
use aenv_template::Templates;
use aenv_types::{NodeId, Project, Reason, Sandbox, SandboxId, Shape, Size, State};
use futures_util::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use tokio::time::timeout;
use tokio_util::task::TaskTracker;

use crate::command::Command;
use crate::error::Result;
use crate::lifecycle::Input;
use crate::loss::Salvage;
use crate::machines::MachineProvider;
use crate::project::ProjectSandboxes;
use crate::recorder::Recorder;
use crate::records::{RecordStore, Records};
use crate::registry::Registry;
use crate::task::{Context, Ownership, Task, supervise};
use crate::unrecorded::Unrecorded;
use crate::watchers::{faults, idle, pressure, sweep, unresponsive, usage};

const RELEASE_TIMEOUT: Duration = Duration::from_secs(10);
const RECONCILED_AT_ONCE: usize = 16;
/// A sandbox that is stuck reconciles later, and must not hold up the others.
const RECONCILE_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Config {
    pub machines: Arc<Machines>,
    pub catalog: Catalog,
    pub history: Arc<History>,
    pub templates: Templates,
    pub converter: Converter,
    pub ownership: Ownership,
    /// A directory for notes of what the catalog has refused.
    pub unrecorded: PathBuf,
    /// A directory for the entries of sandboxes' records that wait for the catalog.
    pub record_queue: PathBuf,
    /// How long the catalog remembers why a sandbox ended.
    pub keep_ended: Duration,
    /// How long a paused sandbox's VM waits for a resume.
    pub keep_paused: Duration,
}

#[derive(Clone)]
pub struct Sandboxes {
    registry: Arc<Registry>,
    machines: Arc<Machines>,
    records: Arc<Records>,
    ownership: Ownership,
    background: TaskTracker,
}

impl Sandboxes {
    /// In the background, this adopts the sandboxes that still run, records as lost those whose VM is gone, and ends VMs
    /// that belong to none. So no sandbox can keep the server from starting.
    pub fn open(config: Config) -> Self {
        let machines = config.machines.clone();
        let sandboxes = Self::with_provider(config, machines.clone(), machines.inventory().locks().clone());
        sandboxes.background.spawn(aenv_machine::maintain(machines, sandboxes.registry.closing.clone()));
        sandboxes.watch(|it| async move { sweep::sweep(&it.registry, &it.machines, &it.records).await });
        sandboxes.watch(|it| async move { faults::watch(&it.registry, &it.machines).await });
        sandboxes.watch(|it| async move { pressure::watch(&it.registry, &it.machines).await });
        sandboxes.watch(|it| async move { idle::watch(&it.registry, &it.machines).await });
        sandboxes.watch(|it| async move { unresponsive::watch(&it.registry, &it.machines).await });
        sandboxes
    }

    /// Takes sandboxes' VMs from `provider`, and starts only the background work that needs no real VM.
    pub fn with_provider(config: Config, provider: Arc<impl MachineProvider>, locks: Arc<Locks>) -> Self {
        let Config {
            machines,
            catalog,
            history,
            templates,
            converter,
            ownership,
            unrecorded,
            record_queue,
            keep_ended,
            keep_paused,
        } = config;
        let store = machines.store().clone();
        let salvage = Salvage { store: store.clone(), templates, converter };
        let recorder = Arc::new(Recorder::new(catalog.clone(), &record_queue));
        let records = Arc::new(Records::new(
            catalog,
            store,
            salvage,
            recorder.clone(),
            Unrecorded::open(unrecorded),
            history,
        ));
        let now = Box::new(Timestamp::now);
        let context =
            Arc::new(Context { machines: provider, records: records.clone(), ownership, keep_paused, now });
        let registry = Registry::new(Box::new(move |registry, id, queue| {
            let context = context.clone();
            supervise(locks.clone(), registry.clone(), id.clone(), queue, move |queue| {
                Task::new(context.clone(), registry.clone(), id.clone()).run(queue).boxed()
            })
            .boxed()
        }));
        let sandboxes = Self { registry, machines, records, ownership, background: TaskTracker::new() };
        sandboxes.watch(|it| async move { sweep::recover_running(&it.registry, &it.records.catalog).await });
        sandboxes
            .watch(|it| async move { sweep::expire(&it.registry, &it.records.catalog, keep_ended).await });
        sandboxes.watch(|it| async move { usage::watch(&it.registry, &it.records.recorder).await });
        // This outlasts the watchers, because a process that has been replaced still carries calls.
        let retired = sandboxes.registry.retired.clone();
        tokio::spawn(async move { recorder.run(retired).await });
        sandboxes
    }

    /// Each watcher has a task of its own, so that a panic in one stops no other.
    fn watch<F: Future<Output = ()> + Send + 'static>(&self, watcher: impl FnOnce(Self) -> F) {
        tokio::spawn(self.registry.closing.clone().run_until_cancelled_owned(watcher(self.clone())));
    }

    pub fn of(&self, project: &Project) -> ProjectSandboxes {
        ProjectSandboxes::new(
            self.registry.clone(),
            self.machines.clone(),
            self.records.catalog.of(project),
            self.records.recorder.clone(),
        )
    }

    /// See [`Self::retire`].
    pub fn is_retired(&self) -> bool {
        self.registry.retired.is_cancelled()
    }

    pub fn is_closing(&self) -> bool {
        self.registry.closing.is_cancelled()
    }

    /// Whether no sandbox has a task here: none runs or starts, and none waits for its upload.
    pub fn is_empty(&self) -> bool {
        self.registry.is_empty()
    }

    /// For a sandbox that runs here, this asks the catalog nothing.
    pub async fn get(&self, id: &SandboxId) -> Result<Sandbox> {
        if let Some(sandbox) = self.running(id) {
            return Ok(sandbox);
        }
        match self.records.get(id).await? {
            Some(sandbox) => Ok(sandbox),
            None => Err(self.records.missing(id).await),
        }
    }

    /// The sandbox's record, if it runs on this node.
    pub fn running(&self, id: &SandboxId) -> Option<Sandbox> {
        self.registry.running(id, Sandbox::clone)
    }

    pub fn running_here(&self) -> Vec<SandboxId> {
        self.registry.all_running(|sandbox| sandbox.id.clone())
    }

    /// The project and the size of each sandbox that runs here.
    pub fn running_sizes(&self) -> Vec<(Project, Shape)> {
        self.registry
            .all_running(|it| (it.project.clone(), Size::within(it.settings.size, it.settings.shape)))
    }

    /// The sandboxes that run here and are containers. This asks the catalog nothing.
    pub fn running_containers(&self) -> Vec<(Project, SandboxId)> {
        let of_container =
            |it: &Sandbox| it.settings.has_containers.then(|| (it.project.clone(), it.id.clone()));
        self.registry.all_running(of_container).into_iter().flatten().collect()
    }

    /// The ID and the access token of each sandbox that runs here. This asks the catalog nothing.
    pub fn running_tokens(&self) -> Vec<(String, String)> {
        self.registry.all_running(|sandbox| (sandbox.id.to_string(), sandbox.access_token.clone()))
    }

    /// The ID and the access token of every sandbox. They are read in small batches, so that other queries get their turn.
    pub async fn stored_tokens(&self) -> Result<Vec<(String, String)>> {
        let mut tokens: Vec<(String, String)> = Vec::new();
        loop {
            let batch = self.records.catalog.access_tokens(tokens.last().map_or("", |(id, _)| id)).await?;
            if batch.is_empty() {
                return Ok(tokens);
            }
            tokens.extend(batch);
        }
    }

    /// How many have ended for this reason since the server started.
    pub fn count_ended(&self, reason: Reason) -> u64 {
        self.records.count_terminations(reason)
    }

    /// Waits for any transition under way, and for whatever a sleeping sandbox needs to wake.
    pub async fn agent(&self, id: &SandboxId) -> Result<Agent> {
        Ok(self.registry.agent(id).await?.1)
    }

    /// Wakes the sandbox, unless its user has paused it.
    pub async fn wake(&self, id: &SandboxId) -> Result<()> {
        self.registry.apply(id, Input::Wake).await.map(drop)
    }

    /// Stores the sandbox with its memory, and gives it to `target`. There it sleeps until [`Self::wake`] or any call.
    pub async fn migrate(&self, id: &SandboxId, target: &NodeId) -> Result<()> {
        self.registry.apply(id, Input::Migrate(target.clone())).await.map(drop)
    }

    /// Ends the VMs of the sandboxes that this node has lost, and takes over those that it has inherited.
    pub async fn reconcile(&self) -> Result<()> {
        let rows = self.records.catalog.own_sandboxes().await?;
        let mut running =
            HashMap::<_, _>::from_iter(self.registry.all_running(|it| (it.id.clone(), it.state)));
        let differing = rows.into_iter().filter(|row| running.remove(&row.id) != Some(row.state));
        let mut doubtful: Vec<_> = differing.map(|row| row.id).collect();
        doubtful.extend(running.into_keys());

        let reconcile =
            async |id| match timeout(RECONCILE_TIMEOUT, self.registry.send(&id, Command::Reconcile)).await {
                Ok(Err(error)) if error.is_failure() => Err(error),
                _ => Ok(()),
            };
        let outcomes: Vec<_> =
            stream::iter(doubtful).map(reconcile).buffer_unordered(RECONCILED_AT_ONCE).collect().await;
        outcomes.into_iter().collect()
    }

    /// Parks every running sandbox. Any that cannot be captured is left running, and named in the error.
    pub async fn shut_down(&self) -> anyhow::Result<()> {
        let mut failures = Vec::new();
        // Some VMs may not have been adopted yet, so their sandboxes have no task.
        let inventory = self.machines.inventory();
        let owners = inventory.vms(false).await.and_then(|vms| inventory.owners(vms)).unwrap_or_default();
        for (reply, id) in self.registry.close(owners, || Command::Apply(Input::Shutdown)) {
            if let Ok(Err(error)) = reply.await
                && error.is_failure()
            {
                failures.push(format!("{id} ({error})"));
            }
        }
        match self.ownership {
            Ownership::WhileNeeded => self.release_all().await,
            Ownership::Permanent => self.park_sleepers().await,
        }
        self.leave().await;
        anyhow::ensure!(
            failures.is_empty(),
            "these sandboxes could not be paused and still run: {}",
            failures.join(", ")
        );
        Ok(())
    }

    /// The other nodes would take a sandbox for lost if its node left before its capture was in the store. So this
    /// waits out an outage of any length.
    async fn release_all(&self) {
        while !self.is_empty()
            && let Err(error) = tokio::select! {
                flushed = self.machines.store().flush(RELEASE_TIMEOUT) => flushed,
                _ = self.machines.storage().lost() => return,
            }
        {
            tracing::warn!("not stopping until the sandboxes are in the store: {error}");
        }
        // Each task releases its sandbox once that is in the store, and then ends.
        let _ = timeout(RELEASE_TIMEOUT, self.registry.finish()).await;
    }

    /// A sandbox for which this fails sleeps on, and its time passes.
    async fn park_sleepers(&self) {
        for sandbox in self.records.catalog.own_sandboxes().await.unwrap_or_default() {
            if matches!(sandbox.state, State::Asleep { .. }) {
                let _ = self.registry.post_while_closing(&sandbox.id, Command::Apply(Input::Park)).await;
            }
        }
    }

    /// Finishes the transitions under way, and leaves every VM as it is for the next server.
    pub async fn leave(&self) {
        self.registry.close(Vec::new(), || Command::Leave);
        self.finish().await;
    }

    /// For a reload. Each sandbox passes to the next process as soon as its own commands are done, so one that is stuck
    /// delays no other. From now on only creates are carried out here, for the requests that are still under way.
    pub fn retire(&self) {
        self.registry.retire();
    }

    /// Returns once every task has ended, and no VM is being started in the background.
    pub async fn finish(&self) {
        self.registry.finish().await;
        self.records.recorder.flush().await;
        self.background.close();
        self.background.wait().await;
        self.machines.base_snapshots().close().await;
    }
}
