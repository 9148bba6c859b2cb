//! Blanks: a booted kernel that has touched no drive, and a formatted disk. Any image starts from these two.
//!
//! Each is made in a task of its own. A caller that is killed meanwhile only stops waiting, so it leaves no VM behind,
//! and the next caller finds the work done.

mod disk;
mod slots;
mod upkeep;

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use aenv_guest_protocol::control::Identity;
use aenv_store::{Shelf, Store};
use aenv_sync::{blocking, lock};
use aenv_types::{BaseSnapshotRoot, Egress, Holder, Id, Keep, Memory, Shape, Snapshot};
use aenv_vmm::{KERNEL_ARGUMENTS, Origin};
use anyhow::{Context, Result, anyhow};
use tokio::sync::{Notify, Semaphore};
use tokio_util::task::TaskTracker;

use self::disk::format_disk;
use self::slots::{Blank, Kind, Slots};
use self::upkeep::Upkeep;
use crate::launch::Uplink;
use crate::{Node, PhaseTimer};

/// Making another blank is quicker than waiting longer for the store.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(3);
/// A boot outlasts a caller that is killed, so no quota bounds how many there are.
const MAX_MADE_AT_ONCE: usize = 4;

pub(crate) struct Blanks {
    slots: Mutex<Slots>,
    /// For [`Node::keep_blanks`], which can give each a task that owns the node.
    requests: Mutex<Vec<Request>>,
    requested: Notify,
    jobs: TaskTracker,
    turns: Semaphore,
    overfull: Notify,
    upkeep: tokio::sync::Mutex<Upkeep>,
}

#[derive(Clone, Copy)]
struct Request {
    kind: Kind,
    shape: Shape,
    /// The server is starting, and will keep this blank.
    is_default: bool,
}

impl Default for Blanks {
    fn default() -> Self {
        Self {
            slots: Mutex::default(),
            requests: Mutex::default(),
            requested: Notify::new(),
            jobs: TaskTracker::new(),
            turns: Semaphore::new(MAX_MADE_AT_ONCE),
            overfull: Notify::new(),
            upkeep: Default::default(),
        }
    }
}

impl Blanks {
    pub(crate) fn includes(&self, memory: &Memory) -> bool {
        lock(&self.slots).has_memory(&memory.layers)
    }

    /// Waits for the boots under way, whose VMs the next server would not know.
    pub(crate) async fn close(&self) {
        self.jobs.close();
        self.jobs.wait().await;
    }

    async fn get(&self, request: Request) -> Result<Snapshot> {
        let (mut slot, is_new) = lock(&self.slots).subscribe(request.kind, request.is_default);
        if is_new {
            lock(&self.requests).push(request);
            self.requested.notify_one();
        }
        let outcome = slot.wait_for(Option::is_some).await?.clone().context("the blank was not made")?;
        outcome.map(|blank| blank.snapshot).map_err(|cause| anyhow!(cause))
    }
}

impl Node {
    /// Makes blanks when they are asked for. No start works without this task.
    pub async fn keep_blanks(self: Arc<Self>) {
        loop {
            self.blanks.requested.notified().await;
            for request in std::mem::take(&mut *lock(&self.blanks.requests)) {
                self.blanks.jobs.spawn(self.clone().fill_slot(request));
            }
        }
    }

    /// Makes the blanks of `shape` now, so that no sandbox waits for them. It also proves that this host can run one.
    pub async fn prepare(&self, shape: Shape) -> Result<()> {
        let get = |kind| self.blanks.get(Request { kind, shape, is_default: true });
        tokio::try_join!(get(Kind::disk(shape)), get(Kind::memory(shape))).map(drop)
    }

    pub(crate) async fn blank_memory(&self, shape: Shape) -> Result<Memory> {
        let request = Request { kind: Kind::memory(shape), shape, is_default: false };
        self.blanks.get(request).await?.memory.context("a blank has no memory")
    }

    pub(crate) async fn blank_disk(&self, shape: Shape) -> Result<Id> {
        let request = Request { kind: Kind::disk(shape), shape, is_default: false };
        self.blanks.get(request).await?.disk.pop().context("a blank has no disk")
    }

    async fn fill_slot(self: Arc<Self>, request: Request) {
        let node = self.clone();
        // In a further task, so that even a panic reaches those who wait.
        let outcome = tokio::spawn(async move { node.find_or_make(request).await }).await;
        let Some(outcome) = outcome.unwrap_or_else(|panic| Err(panic.into())).transpose() else { return };
        let mut slots = lock(&self.blanks.slots);
        slots.fill(request.kind, outcome.map_err(|error| format!("{error:#}")));
        if slots.is_overfull() {
            self.blanks.overfull.notify_one();
        }
    }

    /// Makes nothing if all who asked have gone by the time that its turn comes.
    async fn find_or_make(&self, Request { kind, shape, is_default }: Request) -> Result<Option<Blank>> {
        let mut root = self.base_snapshot_root(kind).await?;
        let is_store_up = match look_up(&self.store, &root).await {
            Ok(Some(found)) if found.is_due_for_renewal() => {
                // The disk may be full. It has not lapsed, and is renewed later.
                return Ok(Some(self.renew_blank(found.clone()).unwrap_or(found)));
            }
            Ok(Some(found)) => return Ok(Some(found)),
            Ok(None) => true,
            // Wrong settings are no outage. But a server that has VMs to look after must come up.
            Err(error)
                if is_default
                    && aenv_store::is_refusal(&error)
                    && self.volumes.attached().await?.is_empty() =>
            {
                return Err(error).context("cannot read the store");
            }
            Err(error) => {
                tracing::warn!("making a new blank, because the store cannot be read: {error}");
                // The usual root may be keeping another blank, under VMs that still run.
                root = Id::derived(&[Id::random().as_str().as_bytes()]);
                false
            }
        };
        let _turn = self.blanks.turns.acquire().await?;
        if lock(&self.blanks.slots).remove_if_abandoned(kind) {
            return Ok(None);
        }
        let snapshot = match kind {
            Kind::Memory { .. } => {
                self.boot_blank(shape, is_store_up).await.context("the guest kernel did not boot")?
            }
            Kind::Disk { .. } => self.format_blank(shape).await?,
        };
        let manifest = self.store.put_manifest(&snapshot)?;
        self.renew_blank(Blank { root, manifest, snapshot, until: SystemTime::now() }).map(Some)
    }

    /// Each server has blanks of its own: no two runs agree on their bytes, and a sandbox depends on those.
    async fn base_snapshot_root(&self, kind: Kind) -> Result<Id> {
        let node = self.id.as_str().as_bytes();
        let (vcpus, mib) = match kind {
            Kind::Disk { mib } => return Ok(Id::derived(&[b"ext4 1", node, &mib.to_le_bytes()])),
            Kind::Memory { vcpus, mib } => (vcpus, mib),
        };
        let kernel = self.guest.kernel.metadata()?;
        let machine = format!("{:?} {vcpus} {mib} {} {:?}", self.platform, kernel.len(), kernel.modified()?);
        let initramfs = tokio::fs::read(&self.guest.initramfs).await?;
        Ok(Id::derived(&[b"blank 1", node, KERNEL_ARGUMENTS.as_bytes(), machine.as_bytes(), &initramfs]))
    }

    async fn boot_blank(&self, shape: Shape, is_store_up: bool) -> Result<Snapshot> {
        tracing::info!("booting a blank with {} vCPUs and {} MiB", shape.vcpus, shape.memory_mib);
        let empty = Snapshot { shape, ..Snapshot::default() };
        let offline = Egress::offline();
        let mut machine = self
            .launch(
                &Id::random(),
                empty,
                Origin::Boot(&self.guest),
                Identity::default(),
                Uplink::New(&offline),
                &mut PhaseTimer::start(),
            )
            .await?;
        let captured = match machine.wake().await {
            Ok(()) => self.capture(&mut machine, Keep::Everything, &mut PhaseTimer::start()).await,
            Err(error) => Err(error),
        };
        self.stop(machine).await;

        let blank = captured?;
        let modules = self.modules_layer(is_store_up).await?;
        Ok(Snapshot { memory: blank.memory.map(|memory| Memory { modules, ..memory }), ..blank })
    }

    async fn format_blank(&self, shape: Shape) -> Result<Snapshot> {
        let (store, scratch) = (self.store.clone(), self.scratch.clone());
        blocking(move || {
            let layer = Id::random();
            store.put_file(Shelf::Layers, &layer, format_disk(shape.disk_bytes(), &scratch)?.path())?;
            Ok(Snapshot { shape, disk: vec![layer], ..Snapshot::default() })
        })
        .await
    }
}

/// A blank that has ended, lapsed or been damaged counts as missing.
async fn look_up(store: &Store, root: &Id) -> io::Result<Option<Blank>> {
    let (store, id) = (store.clone(), root.clone());
    let reading = tokio::task::spawn_blocking(move || {
        let Some(BaseSnapshotRoot { mut root, until }) = store.base_snapshot_root(&id)? else {
            return Ok(None);
        };
        // One of an earlier release has no time, and is renewed at once.
        let holds =
            root.holder == Holder::BaseSnapshot && until.is_none_or(|until| until > SystemTime::now());
        let Some(manifest) = root.manifests.pop().filter(|_| holds) else { return Ok(None) };
        let snapshot = store.manifest(&manifest)?;
        io::Result::Ok(Some(Blank {
            root: id,
            manifest,
            snapshot,
            until: until.unwrap_or(SystemTime::UNIX_EPOCH),
        }))
    });
    match tokio::time::timeout(LOOKUP_TIMEOUT, reading).await?? {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData) => Ok(None),
        outcome => outcome,
    }
}
