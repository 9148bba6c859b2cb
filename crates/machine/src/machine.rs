//! A VM while it runs, and how it is captured.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::{FREEZE_PATH, Identity, JOIN_PATH, MOUNT_PATH, Mount, SETUP_PATH, Setup};
use aenv_storaged::{Layers, Sealed};
use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{
    Added, Defaults, DiskRate, ImageLayer, Keep, LayerKind, Memory, SandboxId, Settings, Snapshot,
};
use aenv_vmm::{Exit, Saved, Vm};
use anyhow::{Context, Result, anyhow};
use async_trait::async_trait;
use serde::Serialize;
use tokio::task::JoinHandle;
use tokio_util::task::AbortOnDropHandle;

use crate::additions::{Addition, partitions};
use crate::agent::{Agent, AgentError};
use crate::budget::{Eviction, MemoryBudget, Registration, VmUsage};
use crate::error::Error;
use crate::inventory::Entry;
use crate::link::{Link, LinkHandle};
use crate::measure::{Measurement, measure};
use crate::setup::{Grant, ServeVolumes};
use crate::timer::PhaseTimer;

/// How long a VM that could not be evicted is paused instead.
const THROTTLE_TIME: Duration = Duration::from_secs(2);
/// The storage daemon answers from its memory, but its successor may have to start first.
const FAULTS_TIMEOUT: Duration = Duration::from_secs(10);

/// What the owner of a VM can do with it. It is a trait so that the owner can be tested without a VM.
#[async_trait]
pub trait MachineHandle: Send + Sync + 'static {
    type Link: LinkHandle;

    fn link(&self) -> &Self::Link;
    fn has_exited(&self) -> bool;
    async fn exited(&self) -> Exit;
    /// Waits until the host needs the VM's memory, and says whether the VM was seen to have work.
    async fn eviction_requested(&self) -> bool;
    /// What has gone wrong with its disks or its memory, if anything has.
    async fn fault(&self) -> Option<String>;
    /// Only a fake cannot be measured.
    fn measure(&self) -> Option<JoinHandle<Measurement>>;
    /// Makes the guest fit for callers, unless it is already.
    async fn resume(&mut self) -> Result<()>;
    /// For a VM whose eviction has failed, as it does on a full disk. While it is paused, it at least does not grow.
    async fn throttle(&mut self, cause: &(dyn Display + Sync));
    /// The balloon keeps this size until the next call or capture.
    async fn set_balloon(&mut self, mib: u32) -> Result<()>;
    async fn stop(self);
    /// Leaves the VM running, for the next process to adopt. The calls that are open go on in this one.
    fn leave(self);
}

/// Dropping it leaves the VM running, for a sweep to adopt or remove.
pub struct Machine {
    pub(crate) entry: Entry,
    pub(crate) vm: Vm,
    link: Arc<Link>,
    /// The snapshot that it was restored from, which gives every capture its shape and image.
    origin: Snapshot,
    /// The modules of the kernel that it runs.
    modules: Option<ImageLayer>,
    /// What its next wake tells the guest.
    identity: Identity,
    grant: Grant,
    volume_server: Option<AbortOnDropHandle<()>>,
    /// Whether the guest may have a [`Setup`] that is not empty.
    has_setup: bool,
    pub(crate) eviction: Eviction,
    /// A VM that waits in a pool is not counted in the memory budget.
    registration: Option<Registration>,
    /// False from the moment the guest may have been paused until it has been woken.
    is_awake: bool,
    may_have_balloon: bool,
    is_kept: bool,
    /// Whether the last capture names every layer of the file that the VMM has mapped. A compaction ends that.
    is_memory_file_captured: bool,
    /// Neither of these is known of a VM that was adopted.
    may_dump: bool,
    disk_rate: Option<DiskRate>,
}

impl Machine {
    pub(crate) fn new(entry: Entry, vm: Vm, link: Arc<Link>, origin: Snapshot, identity: Identity) -> Self {
        Self {
            modules: origin.memory.as_ref().and_then(|memory| memory.modules.clone()),
            entry,
            vm,
            link,
            origin,
            identity,
            grant: Grant::nothing(),
            volume_server: None,
            has_setup: false,
            eviction: Eviction::default(),
            registration: None,
            is_awake: false,
            may_have_balloon: false,
            is_kept: false,
            is_memory_file_captured: false,
            may_dump: false,
            disk_rate: None,
        }
    }

    /// For a VM that this process has just loaded.
    pub(crate) fn loaded(self, disk_rate: DiskRate, may_dump: bool) -> Self {
        Self { may_dump, disk_rate: Some(disk_rate), ..self }
    }

    /// For a VM that another process ran until now.
    pub(crate) fn adopted(self) -> Self {
        self.agent().commands().set_incomplete();
        self.agent().commands().add_variables(&self.identity.env);
        Self { modules: self.entry.inventory.modules(&self.entry.id), may_have_balloon: true, ..self }
    }

    /// A guest that has volumes may call for them as soon as it runs.
    pub(crate) fn grant(&mut self, grant: Grant, serve: &ServeVolumes) {
        self.grant = grant;
        if !self.grant.volumes.is_empty() {
            self.serve_volumes(serve);
        }
    }

    fn serve_volumes(&mut self, serve: &ServeVolumes) {
        let namespace = self.link.agent.namespace();
        self.volume_server.get_or_insert_with(|| self.grant.serve_volumes(serve.clone(), namespace.clone()));
    }

    /// Brings a guest that is awake in line with its grant and its rules.
    pub(crate) async fn set_up(&mut self, serve: &ServeVolumes) -> Result<(), Error> {
        let setup = self.grant.setup(self.link.authority());
        if self.has_setup {
            self.serve_volumes(serve);
        } else if setup == Setup::default() {
            return Ok(());
        }
        let lacking = "had neither volumes nor rules with headers";
        self.ask_for_change(SETUP_PATH, &setup, true, lacking).await?;
        self.has_setup = setup != Setup::default();
        Ok(())
    }

    pub(crate) fn has_image(&self, name: &str) -> bool {
        self.origin.image.added(name).is_some()
    }

    /// What it runs, with one more image.
    pub(crate) fn origin_with(&self, addition: &Addition) -> Result<Snapshot, Error> {
        let mut origin = self.origin.clone();
        addition.add_to(&mut origin).map(|()| origin)
    }

    pub(crate) fn agent(&self) -> &Agent {
        &self.link.agent
    }

    /// Counts its memory in `budget`, until it is dropped or put in a pool.
    pub(crate) fn register(&mut self, budget: &Arc<MemoryBudget>) {
        let usage = VmUsage {
            sandbox: self.entry.sandbox.clone(),
            calls: self.agent().calls(),
            eviction: self.eviction.clone(),
            process: self.vm.process(),
            promised: self.origin.shape.memory_bytes(),
            is_kept: self.is_kept,
        };
        // Dropping the old registration would remove the new one.
        self.registration = None;
        self.registration = Some(budget.register(&self.entry.id, usage));
    }

    /// Pauses it, to wait in a pool.
    pub(crate) async fn set_aside(&mut self) -> Result<()> {
        self.registration = None;
        self.pause().await
    }

    /// Breaks the connections of a VM that has just been captured, as stopping it would. Says whether it may run again.
    ///
    /// From now on only that capture protects its layers from garbage collection.
    pub(crate) async fn keep(&mut self, budget: &Arc<MemoryBudget>) -> bool {
        self.is_kept = true;
        self.register(budget);
        match Arc::get_mut(&mut self.link) {
            Some(link) if self.is_memory_file_captured => link.break_connections().await.is_ok(),
            _ => false,
        }
    }

    pub(crate) async fn resume_kept(&mut self, identity: Identity, budget: &Arc<MemoryBudget>) -> Result<()> {
        self.identity = identity;
        self.is_kept = false;
        self.register(budget);
        self.resume().await
    }

    /// Gives a pooled VM to a sandbox. The guest learns its identity when it is resumed.
    pub(crate) async fn assign(&mut self, sandbox: &SandboxId, identity: Identity) -> Result<()> {
        self.identity = identity;
        Ok(self.entry.assign(sandbox).await?)
    }

    /// Stores what has changed since the last capture. It leaves the VM paused, and may do so on failure too.
    pub(crate) async fn capture(
        &mut self,
        store: &Store,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<Snapshot> {
        self.entry.inventory.storage().check_for_capture()?;
        if keep == Keep::DiskOnly {
            // The next wake thaws the filesystem.
            self.is_awake = false;
            self.while_alive(self.agent().command(FREEZE_PATH, &())).await?;
            timer.end("guest");
        }
        self.capture_frozen(store, keep, timer).await
    }

    /// Like [`Self::capture`], but a disk that is captured alone must be frozen already.
    pub(crate) async fn capture_frozen(
        &mut self,
        store: &Store,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<Snapshot> {
        let storage = self.entry.inventory.storage().clone();
        self.pause().await?;
        let mut saved = match keep {
            Keep::Everything => {
                // A capture that failed may have left one.
                self.move_dump().await?;
                Some(self.vm.save(self.may_dump).await?)
            }
            Keep::DiskOnly => None,
        };
        timer.end("vmm");
        if let Some(memory) = saved.as_mut().and_then(|saved| saved.unwritten.take()) {
            storage.copy_changes(&self.entry.id, memory).await.context("store the guest's memory")?;
        }
        self.move_dump().await?;
        self.vm.flush_disk().await?;
        let Sealed { layers: Layers { disk, memory: layers }, added } = storage.seal(&self.entry.id).await?;
        timer.end("volumes");
        self.is_memory_file_captured =
            self.origin.memory.as_ref().is_some_and(|it| layers.starts_with(&it.layers));
        let Some(Saved { state, .. }) = saved else {
            let added = Added { memory_bytes: 0, ..added };
            return Ok(Snapshot { disk, memory: None, added, ..self.origin.clone() });
        };
        let store = store.clone();
        let state = blocking(move || store.put_state(state.into())).await?;
        let platform = self.vm.platform().clone();
        let memory = Memory {
            layers,
            state,
            platform,
            modules: self.modules.clone(),
            modules_at: self.origin.memory.as_ref().and_then(|memory| memory.modules_at),
            is_synced: false,
            disk_before_start: None,
            disk_rate: self.disk_rate,
        };
        Ok(Snapshot { disk, memory: Some(memory), added, ..self.origin.clone() })
    }

    async fn move_dump(&self) -> Result<()> {
        let Some(path) = self.vm.dump() else { return Ok(()) };
        self.entry
            .inventory
            .storage()
            .move_dump(&self.entry.id, path)
            .await
            .context("store the guest's memory")
    }

    pub(crate) async fn wake(&mut self, has_slept: bool) -> Result<()> {
        self.has_setup = self.while_alive(self.agent().wake(&self.identity, has_slept)).await?;
        self.is_awake = true;
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        self.deflate_balloon().await;
        self.is_awake = false;
        self.vm.pause().await
    }

    /// A guest that has no balloon refuses this, and can do without it.
    async fn deflate_balloon(&mut self) {
        if let Err(error) = self.set_balloon(0).await {
            tracing::warn!("the VM {}: {error:#}", self.entry.id);
            self.may_have_balloon = false;
        }
    }

    /// Has a guest that was restored from a base snapshot mount its image and its disk.
    pub(crate) async fn mount(&self) -> Result<(), Error> {
        let Snapshot { shape, image, .. } = &self.origin;
        let mut layers = partitions(&self.origin);
        let modules = self.modules.as_ref().and_then(|_| layers.pop());
        let has_additions = layers.iter().any(|layer| layer.added.is_some());
        let request = Mount {
            layers,
            modules,
            memory_bytes: Some(shape.memory_bytes()),
            is_for_services: image.has_services,
        };
        self.add_layers(MOUNT_PATH, &request, has_additions).await
    }

    /// Gives the running guest another image. A GC root must protect its layers already.
    pub(crate) async fn join(&mut self, addition: &Addition) -> Result<(), Error> {
        let placed = self.origin_with(addition)?;
        // The layers keep their place on the drive even if the guest refuses the path, because it may have read them.
        let mut unplaced = addition.clone();
        unplaced.placing.path = None;
        let origin = self.origin_with(&unplaced)?;
        if origin != self.origin {
            let image = origin.image.placements(origin.memory.as_ref());
            self.entry
                .inventory
                .storage()
                .extend_image(&self.entry.id, image)
                .await
                .map_err(Error::of_store)?;
            self.set_origin(origin)?;
        }
        let layers = partitions(&placed);
        let mut images = layers.chunk_by(|_, next| next.added.is_none());
        let own = images.find(|layers| layers[0].added.as_ref().is_some_and(|it| it.name == addition.name()));
        let mut own = own.ok_or_else(|| Error::Invalid("the image has no files".into()))?.to_vec();
        // The modules may follow an image that the VM was started with.
        let count = placed.image.added(addition.name()).into_iter().flatten();
        own.truncate(count.filter(|layer| layer.kind != LayerKind::DiskChanges).count());
        self.add_layers(JOIN_PATH, &own, true).await?;
        self.set_origin(placed)
    }

    fn set_origin(&mut self, origin: Snapshot) -> Result<(), Error> {
        self.entry.record_origin(&origin).context("record the VM's images")?;
        self.origin = origin;
        Ok(())
    }

    async fn add_layers(&self, path: &str, request: &impl Serialize, has_paths: bool) -> Result<(), Error> {
        self.ask_for_change(path, request, has_paths, "could add no layer to it").await
    }

    /// If the request `has_paths` of the user's, the guest may refuse one. `lacking` describes an aenv from before it.
    async fn ask_for_change(
        &self,
        path: &str,
        request: &impl Serialize,
        has_paths: bool,
        lacking: &str,
    ) -> Result<(), Error> {
        let mounting = async {
            let Err(error) = self.agent().command(path, request).await else { return Ok(Ok(())) };
            let refusal = match AgentError::within(&error) {
                Some(reply) if has_paths && reply.code == Code::InvalidArgument => {
                    format!("cannot {}: give it another path", reply.message)
                }
                Some(reply) if reply.code == Code::Unimplemented => {
                    format!("the sandbox's memory is from an aenv that {lacking}: start from its disk alone")
                }
                _ => return Err(error),
            };
            Ok(Err(Error::Invalid(refusal)))
        };
        self.while_alive(mounting).await?
    }

    /// Awaits `work` unless the VM exits first. An error quotes the end of the console.
    pub(crate) async fn while_alive<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::select! {
            outcome = work => outcome,
            _ = self.vm.exited() => Err(anyhow!("the VM exited")),
        };
        outcome.map_err(|error| anyhow!("{error:#}. {}", self.vm.console_tail()))
    }
}

#[async_trait]
impl MachineHandle for Machine {
    type Link = Arc<Link>;

    fn link(&self) -> &Arc<Link> {
        &self.link
    }

    fn has_exited(&self) -> bool {
        self.vm.has_exited()
    }

    async fn exited(&self) -> Exit {
        self.vm.exited().await
    }

    async fn eviction_requested(&self) -> bool {
        self.eviction.requested().await
    }

    async fn fault(&self) -> Option<String> {
        match tokio::time::timeout(FAULTS_TIMEOUT, self.entry.inventory.storage().faults()).await {
            Ok(Ok(mut faults)) => faults.remove(&self.entry.id).map(|fault| fault.cause),
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => Some("the storage daemon did not answer".into()),
        }
    }

    fn measure(&self) -> Option<JoinHandle<Measurement>> {
        let storage = self.entry.inventory.storage().clone();
        Some(measure(self.entry.id.clone(), self.vm.process(), storage, self.link.refusals(&self.entry.id)))
    }

    async fn resume(&mut self) -> Result<()> {
        if !self.is_awake {
            self.vm.resume().await?;
            self.wake(false).await?;
        }
        self.deflate_balloon().await;
        Ok(())
    }

    async fn throttle(&mut self, cause: &(dyn Display + Sync)) {
        tracing::warn!("memory is short, and the VM {} cannot be captured: {cause:#}", self.entry.id);
        if self.pause().await.is_ok() {
            tokio::time::sleep(THROTTLE_TIME).await;
        }
        if let Err(error) = self.resume().await {
            tracing::error!("the VM {} did not continue: {error:#}", self.entry.id);
        }
        self.eviction.allow();
    }

    async fn set_balloon(&mut self, mib: u32) -> Result<()> {
        if self.may_have_balloon || mib > 0 {
            self.may_have_balloon = true;
            self.vm.set_balloon(self.origin.shape.into(), mib).await?;
            self.may_have_balloon = mib > 0;
        }
        Ok(())
    }

    async fn stop(self) {
        // The connections break first, because a VMM may be slow to die.
        drop((self.link, self.volume_server));
        self.entry.remove(Some(self.vm)).await;
    }

    fn leave(self) {
        if let Some(link) = Arc::into_inner(self.link) {
            link.leave(self.vm.process(), self.entry.sandbox_path(), self.entry.inventory.locks().clone());
        }
    }
}

/// What a sandbox's guest is told about itself.
pub fn identity(id: &SandboxId, settings: &Settings, image: &Defaults) -> Identity {
    let own = [
        ("E2B_SANDBOX", "true"),
        ("E2B_SANDBOX_ID", id.as_str()),
        ("E2B_TEMPLATE_ID", settings.public_template_id()),
    ];
    let mut identity =
        Identity { removed_services: settings.removed_services.clone(), ..image_identity(image) };
    identity.env.extend(settings.env.clone());
    identity.env.extend(own.map(|(name, value)| (name.into(), value.into())));
    identity
}

/// The identity of a VM that no sandbox has yet.
pub(crate) fn image_identity(image: &Defaults) -> Identity {
    let Defaults { env, user, working_dir, .. } = image.clone();
    Identity { env, user, working_dir, has_services: true, removed_services: Vec::new() }
}
