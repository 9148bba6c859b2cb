//! Base snapshots: a booted kernel that has touched no drive, and a formatted disk. Any image starts from these two.
//!
//! Each is made in a task of its own. A caller that is killed meanwhile only stops waiting, so it leaves no VM behind,
//! and the next caller finds the work done.

mod builder;
mod disk;
mod modules;
mod slots;
mod stored;
mod upkeep;

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use aenv_sync::{FairSemaphore, lock};
use aenv_types::{Id, LayerId, Memory, Project, Shape, Snapshot};
use anyhow::{Context, Result, anyhow};
use tokio::sync::Notify;
use tokio_util::task::TaskTracker;

pub(crate) use self::builder::Builder;
use self::slots::{Kind, Slots};
use self::stored::BaseSnapshot;
use self::upkeep::Upkeep;
use crate::inventory::Inventory;

/// A boot outlasts a caller that is killed, so no quota bounds how many there are.
const MAX_MADE_AT_ONCE: usize = 4;
const TRIM_INTERVAL: Duration = Duration::from_secs(60);
const MAX_IDLE: Duration = Duration::from_secs(24 * 3600);

pub struct BaseSnapshots {
    builder: Builder,
    inventory: Arc<Inventory>,
    slots: Mutex<Slots>,
    jobs: TaskTracker,
    turns: FairSemaphore<Option<Project>>,
    overfull: Notify,
    upkeep: tokio::sync::Mutex<Upkeep>,
}

struct Request {
    kind: Kind,
    shape: Shape,
    project: Option<Project>,
    /// The server is starting, and will keep this base snapshot.
    is_default: bool,
}

impl BaseSnapshots {
    pub(crate) fn new(builder: Builder, inventory: Arc<Inventory>) -> Arc<Self> {
        Arc::new(Self {
            upkeep: Upkeep::new(builder.node.clone(), builder.store.clone(), inventory.clone()).into(),
            builder,
            inventory,
            slots: Mutex::default(),
            jobs: TaskTracker::new(),
            turns: FairSemaphore::new(MAX_MADE_AT_ONCE),
            overfull: Notify::new(),
        })
    }

    /// Makes those of `shape` now, so that no sandbox waits for them. It also proves that this host can run a VM.
    pub async fn prepare(self: &Arc<Self>, shape: Shape) -> Result<()> {
        let get = |kind| self.get(Request { kind, shape, project: None, is_default: true });
        tokio::try_join!(get(Kind::disk(shape)), get(Kind::memory(shape))).map(drop)
    }

    pub(crate) async fn memory(self: &Arc<Self>, shape: Shape, project: Option<&Project>) -> Result<Memory> {
        let request =
            Request { kind: Kind::memory(shape), shape, project: project.cloned(), is_default: false };
        self.get(request).await?.memory.context("a base snapshot has no memory")
    }

    pub(crate) async fn disk(self: &Arc<Self>, shape: Shape, project: Option<&Project>) -> Result<LayerId> {
        let request =
            Request { kind: Kind::disk(shape), shape, project: project.cloned(), is_default: false };
        self.get(request).await?.disk.pop().context("a base snapshot has no disk")
    }

    pub(crate) fn includes(&self, memory: &Memory) -> bool {
        lock(&self.slots).has_memory(&memory.layers)
    }

    /// Gives up those that have had no use for `max_idle`, and those past the limit, for a collection to delete.
    pub async fn trim(&self, max_idle: Duration) -> Result<()> {
        self.upkeep.lock().await.run(&self.slots, max_idle).await
    }

    pub(crate) async fn keep_trimming(&self) {
        loop {
            let _ = tokio::time::timeout(TRIM_INTERVAL, self.overfull.notified()).await;
            if let Err(error) = self.trim(MAX_IDLE).await {
                tracing::warn!("cannot look after the base snapshots in the store yet: {error:#}");
            }
        }
    }

    /// Waits for the boots under way.
    pub async fn close(&self) {
        self.jobs.close();
        self.jobs.wait().await;
    }

    async fn get(self: &Arc<Self>, request: Request) -> Result<Snapshot> {
        let (mut slot, is_new) = lock(&self.slots).subscribe(request.kind, request.is_default);
        if is_new {
            self.jobs.spawn(self.clone().fill_slot(request));
        }
        let outcome = slot.wait_for(Option::is_some).await?.clone().context("no base snapshot was made")?;
        outcome.map(|base| base.snapshot).map_err(|cause| anyhow!(cause))
    }

    async fn fill_slot(self: Arc<Self>, request: Request) {
        let (this, kind) = (self.clone(), request.kind);
        // A further task does the work, so that even a panic reaches those who wait.
        let outcome = tokio::spawn(async move { this.find_or_make(request).await }).await;
        let Some(outcome) = outcome.unwrap_or_else(|panic| Err(panic.into())).transpose() else { return };
        let mut slots = lock(&self.slots);
        slots.fill(kind, outcome.map_err(|error| format!("{error:#}")));
        if slots.is_overfull() {
            self.overfull.notify_one();
        }
    }

    /// Makes nothing if all who asked have gone by the time that its turn comes.
    async fn find_or_make(&self, request: Request) -> Result<Option<BaseSnapshot>> {
        let Request { kind, shape, project, is_default } = request;
        let store = &self.builder.store;
        let mut root = self.builder.root_id(kind).await?;
        let is_store_up = match BaseSnapshot::look_up(store, &root).await {
            Ok(Some(found)) if found.is_due_for_renewal() => {
                // The disk may be full. The GC root has not lapsed, and is then renewed later.
                return Ok(Some(found.clone().renew(store).unwrap_or(found)));
            }
            Ok(Some(found)) => return Ok(Some(found)),
            Ok(None) => true,
            // Wrong settings are no outage. But a server that has VMs to look after must come up.
            Err(error)
                if is_default
                    && aenv_store::is_refusal(&error)
                    && self.inventory.storage().attached().await?.is_empty() =>
            {
                return Err(error).context("cannot read the store");
            }
            Err(error) => {
                tracing::warn!("making a new base snapshot, because the store cannot be read: {error}");
                // The usual GC root may be keeping another base snapshot, under VMs that still run.
                root = Id::derived(&[Id::random().as_str().as_bytes()]);
                false
            }
        };
        // The turn covers only local work, on a guest in which nothing of a user's runs.
        let turn = self.turns.acquire(&project).await;
        if lock(&self.slots).remove_if_abandoned(kind) {
            return Ok(None);
        }
        let mut snapshot = self.builder.build(kind, shape).await?;
        drop(turn);
        if let Some(memory) = &mut snapshot.memory {
            memory.modules = self.builder.modules(is_store_up).await?;
        }
        let manifest = store.put_manifest(&snapshot)?;
        BaseSnapshot { root, manifest, snapshot, until: SystemTime::now() }.renew(store).map(Some)
    }
}
