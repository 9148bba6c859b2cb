//! This host's means of running VMs. [`Machines::acquire`] is the one way to get a VM from a snapshot.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_egress::EgressClient;
use aenv_guest_protocol::control::Identity;
use aenv_host::Usage;
use aenv_net::Network;
use aenv_storaged::StorageClient;
use aenv_store::Store;
use aenv_sync::{blocking, lock};
use aenv_types::{
    DiskRate, Egress, GcRoot, Holder, Image, Keep, Load, ManifestId, Memory, NodeId, Platform, RecentLayers,
    Sandbox, Snapshot,
};
use aenv_vmm::{Guest, Jail, Origin, Size, Vmm};
use anyhow::Context;
use futures_util::future::BoxFuture;

use crate::additions::{Addition, Source};
use crate::admission::Admission;
use crate::base::{BaseSnapshots, Builder};
use crate::budget::MemoryBudget;
use crate::error::{Error, Result};
use crate::inventory::Inventory;
use crate::launcher::{Adoption, EmptyVmm, Launcher, Sharing};
use crate::locks::Locks;
use crate::machine::{Machine, MachineHandle};
use crate::pools::Pools;
use crate::setup::{Grant, ServeVolumes};
use crate::start::{Purpose, Start, Uplink};
use crate::timer::PhaseTimer;

/// How long an adoption waits for a manifest.
const MANIFEST_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a restore waits for an agent that did not answer at its pause.
const STUCK_TIMEOUT: Duration = Duration::from_secs(20);

/// Gives the storage daemon the logins that an image's registry-backed layers need.
pub type FetchLogins = Box<dyn Fn(Image) -> BoxFuture<'static, Result<()>> + Send + Sync>;

pub struct Config {
    /// Tells this server from others that use the store.
    pub node: NodeId,
    pub store: Store,
    pub fetch_logins: FetchLogins,
    pub vmm: Arc<dyn Vmm>,
    pub jail: Jail,
    pub disk_rate: DiskRate,
    pub guest: Guest,
    pub network: Network,
    pub egress: Arc<EgressClient>,
    pub serve_volumes: ServeVolumes,
    /// Gets a directory for each VM.
    pub vms: PathBuf,
    pub scratch: PathBuf,
    /// The file of the [`Locks`].
    pub locks: PathBuf,
    /// The most pooled VMMs, and the most pooled VMs.
    pub pool_size: usize,
    /// For all VMs together, besides what the host itself can spare.
    pub memory_limit: Option<u64>,
    /// Where the storage daemon runs, and how to start one there.
    pub storage_daemon: (PathBuf, Command),
}

pub struct Machines {
    store: Store,
    scratch: PathBuf,
    fetch_logins: FetchLogins,
    inventory: Arc<Inventory>,
    launcher: Arc<Launcher>,
    base_snapshots: Arc<BaseSnapshots>,
    pools: Pools,
    budget: Arc<MemoryBudget>,
    admission: Admission,
    recent_layers: Mutex<RecentLayers>,
    is_draining: AtomicBool,
}

pub struct MemoryUse {
    pub vms: usize,
    /// The VMs of paused sandboxes, which `vms` and `promised` leave out.
    pub kept_vms: usize,
    pub promised: u64,
    /// What VMs use, without the pages that they share.
    pub private: u64,
    /// What this server and the storage daemon use.
    pub servers: u64,
    /// What is left until the host is short.
    pub left: u64,
}

impl Machines {
    pub async fn open(config: Config) -> anyhow::Result<Self> {
        let Config { node, store, vmm, guest, scratch, .. } = config;
        let locks = Locks::open(&config.locks)?;
        let inventory = Inventory::open(config.vms, locks.clone(), &*vmm, config.storage_daemon).await?;
        let budget = MemoryBudget::new(config.memory_limit, locks, inventory.processes().await?)?;
        let launcher = Arc::new(Launcher {
            platform: aenv_vmm::platform(&*vmm),
            vmm,
            jail: config.jail,
            network: config.network,
            egress: config.egress,
            serve_volumes: config.serve_volumes,
            disk_rate: config.disk_rate,
            inventory: inventory.clone(),
            budget: budget.clone(),
            working_sets: Default::default(),
        });
        let builder = Builder {
            guest,
            launcher: launcher.clone(),
            store: store.clone(),
            node,
            scratch: scratch.clone(),
        };
        Ok(Self {
            base_snapshots: BaseSnapshots::new(builder, inventory.clone()),
            store,
            scratch,
            fetch_logins: config.fetch_logins,
            inventory,
            launcher,
            pools: Pools::new(config.pool_size),
            admission: Admission::new(2 * std::thread::available_parallelism()?.get(), budget.clone()),
            budget,
            recent_layers: Mutex::default(),
            is_draining: false.into(),
        })
    }

    /// Gets a running VM by the quickest way there is. A failure leaves nothing behind.
    ///
    /// If the VM did not start from a manifest that the caller has, this also returns the one that it did start from.
    pub async fn acquire(
        &self,
        start: Start<'_>,
        source: Source,
        timer: &mut PhaseTimer,
    ) -> Result<(Machine, Option<ManifestId>)> {
        let began = Instant::now();
        let (shape, purpose, uplink) = (source.snapshot.shape, start.purpose, start.uplink);
        let cached = source.cache_key.as_ref().and_then(|key| self.pools.template_memory.find(key, shape));
        let (mut machine, manifest) = if let Some((manifest, mounted)) = cached {
            // The template is started often, so a VM that has mounted it was captured. A restore of that may be waiting.
            let machine = if let (Purpose::Sandbox(grant), Uplink::New(rules)) = (purpose, uplink)
                && let Some(pooled) = self.pools.take_vm(&manifest).await
                && let Some(machine) = self.assign(pooled, grant, start.identity.clone(), rules, timer).await
            {
                machine
            } else {
                self.restore(start, mounted.clone().into(), timer).await?
            };
            self.pools.want_vm(manifest.clone(), mounted);
            (machine, Some(manifest))
        } else {
            let manifest = source.is_derived.then(|| self.store.put_manifest(&source.snapshot));
            let manifest = manifest.transpose().context("store the manifest")?;
            let machine = self.restore(start, source.clone(), timer).await?;
            if let Some(key) = source.cache_key {
                self.pools.template_memory.count_start(key, source.snapshot);
            }
            (machine, manifest)
        };
        match (self.set_up(&mut machine).await, uplink) {
            (Ok(()), _) => {}
            (Err(error), Uplink::Kept(_)) => {
                tracing::error!("the VM {} runs, but: {error}", machine.entry.id)
            }
            (Err(error), Uplink::New(_)) => {
                machine.stop().await;
                return Err(error);
            }
        }
        if let Purpose::Sandbox(..) | Purpose::Build(_) = purpose {
            machine.eviction.allow();
            self.pools.want_vmm(shape.into(), began.elapsed());
        }
        Ok((machine, manifest))
    }

    /// Tells a running guest of its volumes, its size and the authority that its rules need.
    pub async fn set_up(&self, machine: &mut Machine) -> Result<()> {
        machine.set_up(&self.launcher.serve_volumes).await
    }

    async fn restore(&self, start: Start<'_>, mut source: Source, timer: &mut PhaseTimer) -> Result<Machine> {
        source.slept.take_if(|_| !self.can_advance_clock());
        loop {
            // The future is large, and every caller's would hold it.
            match Box::pin(self.try_restore(start.clone(), source.clone(), timer)).await {
                // Another host may have saved the clock in a form that cannot be moved on.
                Err(Error::Failed(error)) if source.slept.take().is_some() => {
                    tracing::warn!("restoring a VM with its clocks as they were, because of: {error:#}");
                }
                restored => return restored,
            }
        }
    }

    /// Base snapshots supply the memory and the disk that `snapshot` lacks, and the pool a VMM if it has one.
    async fn try_restore(
        &self,
        start: Start<'_>,
        Source { mut snapshot, slept, is_private, was_stuck, .. }: Source,
        timer: &mut PhaseTimer,
    ) -> Result<Machine> {
        let Start { purpose, uplink, .. } = start;
        let needs_mount = snapshot.memory.is_none();
        let memory = match snapshot.memory.take() {
            Some(memory) => memory,
            None => self.base_snapshots.memory(snapshot.shape, purpose.project()).await?,
        };
        self.check_platform(&memory)?;
        if snapshot.disk.is_empty() {
            snapshot.disk.push(self.base_snapshots.disk(snapshot.shape, purpose.project()).await?);
        }
        snapshot.memory = Some(memory.clone());
        let (store, state) = (self.store.clone(), memory.state.clone());
        let state = blocking(move || store.state(&state)).await.map_err(Error::of_store)?;
        (self.fetch_logins)(snapshot.image.clone()).await?;
        lock(&self.recent_layers).add(&snapshot);
        timer.end("store");

        let turn = self.admission.wait_for_turn(purpose.project()).await?;
        timer.end("queue");
        let (sandbox, size) = (purpose.sandbox(), snapshot.shape.into());
        let vmm = match uplink {
            Uplink::New(_) if let Some(pooled) = self.pools.take_vmm(size, sandbox).await => pooled,
            Uplink::New(_) => self.launcher.spawn(sandbox, size, None, None, timer).await?,
            Uplink::Kept(link) => self.launcher.spawn(sandbox, size, None, Some(link), timer).await?,
        };
        let _turn = turn.hold_while_busy(vmm.vm.process());
        let sharing = match uplink {
            _ if self.base_snapshots.includes(&memory) => Sharing::Base,
            // An evicted VM takes no overlay, because the host must be able to drop its pages.
            Uplink::New(_) if is_private => Sharing::Ancestor,
            _ => Sharing::Snapshot,
        };
        let origin = Origin::State { state: &state, slept };
        let launching = self.launcher.launch(vmm, start, snapshot, origin, sharing, timer);
        let mut machine = launching.await.map_err(Error::of_store)?;

        let id = machine.entry.id.clone();
        if let Uplink::Kept(_) = uplink {
            // The guest may have answered on its connections already, so it must not be restored a second time.
            if let Err(error) = machine.wake(slept.is_some()).await {
                tracing::error!("the VM {id} runs, but did not wake: {error:#}");
            }
            return Ok(machine);
        }
        let waking = async {
            let limit = if was_stuck { STUCK_TIMEOUT } else { Duration::MAX };
            tokio::time::timeout(limit, machine.wake(slept.is_some()))
                .await
                .map_err(|_| Error::StuckAgent)??;
            self.launcher.working_sets.learn(&memory, &machine.vm).await;
            if needs_mount { machine.mount().await } else { Ok(()) }
        };
        let woken = self.storage().unless_stalled(&id, waking).await;
        if let Err(error) = woken.unwrap_or_else(|stall| Err(Error::of_store(stall))) {
            machine.stop().await;
            return Err(error);
        }
        timer.end("guest");
        Ok(machine)
    }

    /// Gives a pooled VM to a sandbox. If that fails, the start does without it.
    async fn assign(
        &self,
        mut machine: Machine,
        grant: &Grant,
        identity: Identity,
        rules: &Egress,
        timer: &mut PhaseTimer,
    ) -> Option<Machine> {
        let assigning = async {
            machine.assign(&grant.sandbox, identity).await?;
            machine.grant(grant.clone(), &self.launcher.serve_volumes);
            machine.register(&self.budget);
            machine.link().reassign(Some(&grant.project), rules).await?;
            timer.end("network");
            machine.resume().await
        };
        if let Err(error) = assigning.await {
            tracing::warn!("passing over a pooled VM: {error:#}");
            machine.stop().await;
            return None;
        }
        timer.end("guest");
        Some(machine)
    }

    /// Stores a manifest that names all of the machine's images and `addition`, for a GC root. Returns `None` if the
    /// machine has that image already.
    pub async fn prepare_join(&self, machine: &Machine, addition: &Addition) -> Result<Option<ManifestId>> {
        if machine.has_image(addition.name()) {
            return Ok(None);
        }
        let Snapshot { shape, image, .. } = machine.origin_with(addition)?;
        (self.fetch_logins)(image.clone()).await?;
        let images = Snapshot { shape, image, ..Snapshot::default() };
        lock(&self.recent_layers).add(&images);
        Ok(Some(self.store.put_manifest(&images).context("store the manifest")?))
    }

    /// Comes after [`Self::prepare_join`].
    pub async fn join(&self, machine: &mut Machine, addition: &Addition) -> Result<()> {
        machine.join(addition).await
    }

    /// Lets the VM of a sandbox that has just been paused wait for a resume. Says whether it can.
    pub async fn keep(&self, machine: &mut Machine) -> bool {
        !self.budget.is_tight() && machine.keep(&self.budget).await
    }

    /// Continues a VM that was [kept](Self::keep).
    pub async fn resume_kept(&self, machine: &mut Machine, identity: Identity, grant: Grant) -> Result<()> {
        machine.grant(grant, &self.launcher.serve_volumes);
        machine.resume_kept(identity, &self.budget).await?;
        self.set_up(machine).await
    }

    /// Stops the pools' VMMs and VMs, and drops the memory files that no VM maps.
    pub async fn empty_caches(&self) {
        self.pools.empty().await;
        // The storage daemon of release 0.1.0 refuses this, and has no such cache.
        let _ = self.storage().empty_memory_cache().await;
    }

    /// Stores what has changed since the machine's last capture. It leaves the VM paused, and may do so on failure too.
    pub async fn capture(
        &self,
        machine: &mut Machine,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> anyhow::Result<Snapshot> {
        let captured = machine.capture(&self.store, keep, timer).await?;
        if captured.memory.is_some() {
            lock(&self.recent_layers).add(&captured);
        }
        Ok(captured)
    }

    /// Takes over the VM that another process, or a task that has failed, left for `sandbox`.
    pub async fn adopt(&self, sandbox: &Sandbox) -> Result<Adoption> {
        let stored_origin = async {
            let manifest = tokio::time::timeout(MANIFEST_TIMEOUT, self.manifest(&sandbox.snapshot)).await;
            let too_slow = |_| Error::StoreUnavailable("the store does not answer: try again".into());
            Ok(Snapshot { shape: sandbox.settings.shape, ..manifest.map_err(too_slow)?? })
        };
        self.launcher.adopt(sandbox, stored_origin).await
    }

    pub(crate) async fn spawn_for_pool(&self, size: Size) -> Result<EmptyVmm> {
        let _turn = self.admission.wait_for_turn(None).await?;
        Ok(self.launcher.spawn_connected(size).await?)
    }

    pub async fn manifest(&self, id: &ManifestId) -> Result<Snapshot> {
        read_manifest(&self.store, id).await
    }

    /// Stores a snapshot that no record names, with a GC root of its own.
    pub fn put_with_root(&self, snapshot: &Snapshot, holder: Holder) -> anyhow::Result<ManifestId> {
        let manifest = self.store.put_manifest(snapshot).context("store the manifest")?;
        self.store.put_root(&manifest, &GcRoot { manifests: vec![manifest.clone()], holder })?;
        Ok(manifest)
    }

    pub fn check_platform(&self, memory: &Memory) -> Result<()> {
        if self.platform().can_restore(&memory.platform) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "its memory was captured by {}, and this server runs {}: use a server like the first, or resume \
             a paused sandbox from its disk alone with memory=false (`aenv resume --no-memory`)",
            memory.platform,
            self.platform().compared_to(&memory.platform)
        )))
    }

    /// Whether a guest that has slept finds that time passed on its monotonic clock, so that its timers are on time.
    pub fn can_advance_clock(&self) -> bool {
        self.launcher.vmm.can_advance_clock()
    }

    /// What this node tells the others.
    pub fn load(&self) -> Load {
        Load {
            vms: self.budget.vms().len(),
            free_bytes: self.budget.unclaimed_bytes(),
            layers: lock(&self.recent_layers).sketch(),
            is_draining: self.is_draining(),
        }
    }

    /// How many sandboxes this node would start now without any wait.
    pub fn free_slots(&self) -> u64 {
        if self.is_draining() { 0 } else { self.budget.unclaimed_bytes() / aenv_types::START_BYTES }
    }

    /// A node that drains takes no new sandbox, and wakes only those that it has.
    pub fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    pub fn memory_use(&self) -> MemoryUse {
        let vms = self.budget.vms();
        let running = vms.iter().filter(|vm| !vm.is_kept);
        let servers = [Some("/proc/self".into()), self.storage().process()];
        let (available, reserve) = self.budget.levels();
        MemoryUse {
            vms: running.clone().count(),
            kept_vms: vms.iter().filter(|vm| vm.is_kept).count(),
            promised: running.map(|vm| vm.promised).sum(),
            private: vms.iter().map(|vm| vm.measure().private_bytes).sum(),
            servers: servers.iter().flatten().flat_map(|it| Usage::of(it)).map(|it| it.private_bytes).sum(),
            left: available.saturating_sub(reserve),
        }
    }

    /// Ends the VMs that are left, and removes all that was put on the host.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.pools.empty().await;
        self.launcher.close().await
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn scratch(&self) -> &Path {
        &self.scratch
    }

    pub fn inventory(&self) -> &Inventory {
        &self.inventory
    }

    pub fn storage(&self) -> &Arc<StorageClient> {
        self.inventory.storage()
    }

    pub fn base_snapshots(&self) -> &Arc<BaseSnapshots> {
        &self.base_snapshots
    }

    pub fn pools(&self) -> &Pools {
        &self.pools
    }

    pub fn budget(&self) -> &MemoryBudget {
        &self.budget
    }

    /// What memory must have been captured by, for this node to restore it.
    pub fn platform(&self) -> &Platform {
        &self.launcher.platform
    }

    pub fn egress(&self) -> &EgressClient {
        &self.launcher.egress
    }

    pub fn network(&self) -> &Network {
        &self.launcher.network
    }
}

pub async fn read_manifest(store: &Store, id: &ManifestId) -> Result<Snapshot> {
    let (store, id) = (store.clone(), id.clone());
    blocking(move || store.manifest(&id)).await.map_err(Error::of_store)
}
