//! A VM while it runs, and how it is captured.

use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::{Addition, Identity, Mount, Partition};
use aenv_storaged::{Layers, Sealed};
use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{Added, Defaults, ImageLayer, Keep, Memory, SandboxId, Settings, Snapshot, VmId};
use aenv_vmm::{Saved, Vm};
use anyhow::{Context, Result, anyhow};

use crate::agent::{Agent, AgentError};
use crate::budget::{Eviction, MemoryBudget, Registration, VmUsage};
use crate::error::Error;
use crate::inventory::Entry;
use crate::link::Link;
use crate::timer::PhaseTimer;

/// How long a VM that could not be evicted is paused instead.
const THROTTLE_TIME: Duration = Duration::from_secs(2);
/// The storage daemon answers from its memory, but its successor may have to start first.
const FAULTS_TIMEOUT: Duration = Duration::from_secs(10);

/// Dropping it leaves the VM running, for a sweep to adopt or remove.
pub struct Machine {
    entry: Entry,
    vm: Vm,
    link: Arc<Link>,
    /// The snapshot that it was restored from, which gives every capture its shape and image.
    origin: Snapshot,
    /// The modules of the kernel that it runs.
    modules: Option<ImageLayer>,
    /// What its next wake tells the guest.
    identity: Identity,
    eviction: Eviction,
    /// A VM that waits in a pool is not counted in the memory budget.
    registration: Option<Registration>,
    /// False from the moment the guest may have been paused until it has been woken.
    is_awake: bool,
    may_have_balloon: bool,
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
            eviction: Eviction::default(),
            registration: None,
            is_awake: false,
            may_have_balloon: false,
        }
    }

    /// For a VM that another process ran until now.
    pub(crate) fn adopted(self) -> Self {
        Self { modules: self.entry.inventory().modules(self.id()), may_have_balloon: true, ..self }
    }

    pub fn id(&self) -> &VmId {
        self.entry.id()
    }

    pub fn vm(&self) -> &Vm {
        &self.vm
    }

    pub fn link(&self) -> &Arc<Link> {
        &self.link
    }

    pub fn agent(&self) -> &Agent {
        self.link.agent()
    }

    pub fn eviction(&self) -> &Eviction {
        &self.eviction
    }

    /// Counts its memory in `budget`, until it is dropped or put in a pool.
    pub(crate) fn register(&mut self, budget: &Arc<MemoryBudget>) {
        let usage = VmUsage {
            sandbox: self.entry.sandbox().cloned(),
            calls: self.agent().calls(),
            eviction: self.eviction.clone(),
            process: self.vm.process(),
            promised: self.origin.shape.memory_bytes(),
        };
        self.registration = Some(budget.register(self.id(), usage));
    }

    /// Pauses it, to wait in a pool.
    pub(crate) async fn set_aside(&mut self) -> Result<()> {
        self.registration = None;
        self.pause().await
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
        let storage = self.entry.inventory().storage().clone();
        storage.check_for_capture()?;
        if keep == Keep::DiskOnly {
            // The next wake thaws the filesystem.
            self.is_awake = false;
            self.while_alive(self.agent().freeze()).await?;
            timer.end("guest");
        }
        self.pause().await?;
        let mut saved = match keep {
            Keep::Everything => Some(self.vm.save().await?),
            Keep::DiskOnly => None,
        };
        timer.end("vmm");
        if let Some(memory) = saved.as_mut().and_then(|saved| saved.unwritten.take()) {
            storage.copy_changes(self.id(), memory).await.context("store the guest's memory")?;
        }
        self.vm.flush_disk().await?;
        let Sealed { layers: Layers { disk, memory: layers }, added } = storage.seal(self.id()).await?;
        timer.end("volumes");
        let Some(Saved { state, .. }) = saved else {
            let added = Added { memory_bytes: 0, ..added };
            return Ok(Snapshot { disk, memory: None, added, ..self.origin.clone() });
        };
        let store = store.clone();
        let state = blocking(move || store.put_state(state.into())).await?;
        let platform = self.vm.platform().clone();
        let memory = Memory { layers, state, platform, modules: self.modules.clone(), is_synced: false };
        Ok(Snapshot { disk, memory: Some(memory), added, ..self.origin.clone() })
    }

    /// Makes the guest fit for callers, unless it is already.
    pub async fn resume(&mut self) -> Result<()> {
        if !self.is_awake {
            self.vm.resume().await?;
            self.wake().await?;
        }
        self.deflate_balloon().await;
        Ok(())
    }

    pub(crate) async fn wake(&mut self) -> Result<()> {
        self.while_alive(self.agent().wake(&self.identity)).await?;
        self.is_awake = true;
        Ok(())
    }

    async fn pause(&mut self) -> Result<()> {
        self.deflate_balloon().await;
        self.is_awake = false;
        self.vm.pause().await
    }

    /// For a VM whose eviction has failed, as it does on a full disk. While it is paused, it at least does not grow.
    pub async fn throttle(&mut self, cause: &(dyn std::fmt::Display + Sync)) {
        tracing::warn!("memory is short, and the VM {} cannot be captured: {cause:#}", self.id());
        if self.pause().await.is_ok() {
            tokio::time::sleep(THROTTLE_TIME).await;
        }
        if let Err(error) = self.resume().await {
            tracing::error!("the VM {} did not continue: {error:#}", self.id());
        }
        self.eviction.allow();
    }

    /// The balloon keeps this size until the next call or capture.
    pub async fn set_balloon(&mut self, mib: u32) -> Result<()> {
        if self.may_have_balloon || mib > 0 {
            self.may_have_balloon = true;
            self.vm.set_balloon(self.origin.shape.into(), mib).await?;
            self.may_have_balloon = mib > 0;
        }
        Ok(())
    }

    /// A guest that has no balloon refuses this, and can do without it.
    async fn deflate_balloon(&mut self) {
        if let Err(error) = self.set_balloon(0).await {
            tracing::warn!("the VM {}: {error:#}", self.id());
            self.may_have_balloon = false;
        }
    }

    /// Has a guest that was restored from a base snapshot mount its image and its disk.
    pub(crate) async fn mount(&self) -> Result<(), Error> {
        let image = &self.origin.image;
        let modules = self.modules.as_ref();
        let places = image.placements(modules).into_iter().zip(image.layers.iter().chain(modules));
        let mut layers: Vec<_> = places
            .map(|(place, layer)| Partition {
                offset: place.offset,
                size: layer.size,
                filesystem: place.registry_image.map(|image| image.filesystem),
                added: layer
                    .added
                    .as_ref()
                    .map(|it| Addition { path: it.path.clone(), name: it.id.to_string() }),
            })
            .collect();
        let modules = modules.and_then(|_| layers.pop());
        let has_additions = layers.iter().any(|layer| layer.added.is_some());
        let mounting = async {
            let Err(error) = self.agent().mount(&Mount { layers, modules }).await else { return Ok(Ok(())) };
            match AgentError::within(&error) {
                Some(reply) if has_additions && reply.code == Code::InvalidArgument => {
                    Ok(Err(Error::Invalid(format!("cannot {}: give it another path", reply.message))))
                }
                _ => Err(error),
            }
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

    /// What has gone wrong with its disks or its memory, if anything has.
    pub async fn fault(&self) -> Option<String> {
        match tokio::time::timeout(FAULTS_TIMEOUT, self.entry.inventory().storage().faults()).await {
            Ok(Ok(mut faults)) => faults.remove(self.id()).map(|fault| fault.cause),
            Ok(Err(error)) => Some(error.to_string()),
            Err(_) => Some("the storage daemon did not answer".into()),
        }
    }

    pub async fn stop(self) {
        // The connections break first, because a VMM may be slow to die.
        drop(self.link);
        self.entry.remove(Some(self.vm)).await;
    }

    /// Leaves the VM running, for the next process to adopt. The calls that are open go on in this one.
    pub fn leave(self) {
        if let Some(link) = Arc::into_inner(self.link) {
            link.leave(self.vm.process(), self.entry.sandbox_path(), self.entry.inventory().locks().clone());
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
    let mut identity = image_identity(image);
    identity.env.extend(settings.env.clone());
    identity.env.extend(own.map(|(name, value)| (name.into(), value.into())));
    identity
}

/// The identity of a VM that no sandbox has yet.
pub(crate) fn image_identity(image: &Defaults) -> Identity {
    let Defaults { env, user, working_dir, .. } = image.clone();
    Identity { env, user, working_dir, has_services: true }
}
