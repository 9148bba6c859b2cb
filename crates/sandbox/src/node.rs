//! The two verbs: `restore` turns a snapshot into a machine, and `capture` a machine into a snapshot.

use std::io;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use aenv_cluster::RecentLayers;
use aenv_guest_protocol::control::Identity;
use aenv_net::Network;
use aenv_storaged::{Layers, Sealed, Volumes};
use aenv_store::Store;
use aenv_sync::{InUse, blocking, lock};
use aenv_template::Logins;
use aenv_types::{Added, Id, Keep, Memory, Platform, Project, Snapshot};
use aenv_vmm::{DiskRate, Guest, Jail, Origin, Saved, Vm, Vmm};
use anyhow::Context;
use tokio::sync::Semaphore;

use crate::blank::Blanks;
use crate::launch::Uplink;
use crate::locks::Locks;
use crate::machine::Machine;
use crate::room::Room;
use crate::spares::Spares;
use crate::standby::Standbys;
use crate::starts::Starts;
use crate::warm::Warm;
use crate::working_set::WorkingSets;
use crate::{Error, PhaseTimer, Result};

pub struct NodeConfig {
    /// Tells this server from others that use the store.
    pub id: Id,
    pub store: Store,
    pub logins: Logins,
    pub vmm: Arc<dyn Vmm>,
    pub jail: Jail,
    pub disk_rate: DiskRate,
    pub guest: Guest,
    pub network: Network,
    /// Gets a directory for each VM.
    pub vms: PathBuf,
    pub scratch: PathBuf,
    /// The file of the [`Locks`].
    pub locks: PathBuf,
    /// How many VMMs to keep started ahead of their use, and how many standbys.
    pub spares: usize,
    /// For all VMs together, besides what the host itself can spare.
    pub memory_limit: Option<u64>,
    /// Where the volume server runs, and how to start one there.
    pub volume_server: (PathBuf, Command),
}

/// This host's means of running VMs.
pub struct Node {
    pub(crate) id: Id,
    pub(crate) store: Store,
    logins: Logins,
    pub(crate) recent_layers: Mutex<RecentLayers>,
    pub(crate) is_draining: AtomicBool,
    pub(crate) guest: Guest,
    pub(crate) platform: Platform,
    pub(crate) scratch: PathBuf,
    pub(crate) blanks: Blanks,
    pub(crate) spares: Spares,
    pub(crate) standbys: Standbys,
    pub(crate) warm: Warm,
    pub(crate) working_sets: WorkingSets,
    pub(crate) room: Arc<Room>,
    pub(crate) locks: Arc<Locks>,
    pub(crate) volumes: Arc<Volumes>,
    network: Network,
    pub(crate) vmm: Arc<dyn Vmm>,
    pub(crate) jail: Jail,
    pub(crate) disk_rate: DiskRate,
    vms: PathBuf,
    pub(crate) starts: Starts,
    /// Each project has its own turns, since a diff waits for guests.
    pub(crate) diffs: InUse<Project, Semaphore>,
}

/// Whom a VM is restored for, and into what.
pub(crate) struct Start<'a> {
    pub(crate) id: &'a Id,
    /// Nothing, if it only fills one of the server's caches.
    pub(crate) project: Option<&'a Project>,
    pub(crate) identity: Identity,
    pub(crate) uplink: Uplink<'a>,
}

impl Node {
    /// Adopts the volume server, or starts one.
    pub async fn open(config: NodeConfig) -> anyhow::Result<Self> {
        let NodeConfig {
            id,
            store,
            logins,
            vmm,
            jail,
            disk_rate,
            guest,
            network,
            vms,
            scratch,
            locks,
            spares,
            memory_limit,
            volume_server: (directory, command),
        } = config;
        std::fs::create_dir_all(&vms)?;
        // They have lost their disks and memory, and would keep the dead server's devices busy.
        let remove_all = async {
            for entry in std::fs::read_dir(&vms)? {
                Vm::remove(&entry?.path()).await?;
            }
            Ok(())
        };
        let volumes = Arc::new(Volumes::open(directory, command, remove_all).await?);
        for entry in std::fs::read_dir(&vms)? {
            Vm::check_adoptable(&*vmm, &entry?.path())?;
        }
        let locks = Locks::open(&locks)?;
        let room = Arc::new(Room::new(memory_limit, locks.clone())?);
        let platform = aenv_vmm::platform(&*vmm);
        let cpus = std::thread::available_parallelism()?.get();
        Ok(Self {
            id,
            store,
            logins,
            recent_layers: Mutex::default(),
            is_draining: false.into(),
            guest,
            platform,
            scratch,
            blanks: Blanks::default(),
            spares: Spares::new(spares),
            standbys: Standbys::new(spares),
            warm: Warm::default(),
            working_sets: WorkingSets::default(),
            starts: Starts::new(2 * cpus, room.clone()),
            room,
            locks,
            volumes,
            network,
            vmm,
            jail,
            disk_rate,
            vms,
            diffs: InUse::default(),
        })
    }

    pub fn volumes(&self) -> &Arc<Volumes> {
        &self.volumes
    }

    /// What memory must have been captured by, for this node to restore it.
    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    pub fn network(&self) -> &Network {
        &self.network
    }

    pub fn locks(&self) -> &Arc<Locks> {
        &self.locks
    }

    /// Removes what the node has put on the host. It ends the machines that are left.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.drop_spares().await;
        for id in self.directories()?.into_iter().chain(self.volumes.status().await?.owners) {
            self.release(&id).await;
        }
        self.jail.close();
        self.volumes.shut_down().await?;
        Ok(self.network.close()?)
    }

    pub async fn manifest(&self, id: &Id) -> Result<Snapshot> {
        let (store, id) = (self.store.clone(), id.clone());
        blocking(move || store.manifest(&id)).await.map_err(|error| Error::of_store(error.into()))
    }

    /// Whether the manifest is whole, here or in the store.
    pub(crate) async fn can_read(&self, manifest: &Id) -> Result<bool> {
        match self.manifest(manifest).await {
            Err(Error::Failed(error)) if error.downcast_ref().is_some_and(aenv_store::is_damage) => Ok(false),
            outcome => outcome.map(|_| true),
        }
    }

    pub(crate) fn check_platform(&self, memory: &Memory) -> Result<()> {
        if self.platform.can_restore(&memory.platform) {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "its memory was captured by {}, and this server runs {}: use a server like the first, or resume \
             a paused sandbox from its disk alone with memory=false (`aenv resume --no-memory`)",
            memory.platform,
            self.platform.compared_to(&memory.platform)
        )))
    }

    /// A snapshot with no memory starts from a blank. A failure leaves nothing behind.
    pub(crate) async fn restore(
        &self,
        Start { id, project, identity, uplink }: Start<'_>,
        mut snapshot: Snapshot,
        timer: &mut PhaseTimer,
    ) -> Result<Machine> {
        let from_blank = snapshot.memory.is_none();
        let memory = match snapshot.memory.take() {
            Some(memory) => memory,
            None => self.blank_memory(snapshot.shape).await?,
        };
        self.check_platform(&memory)?;
        if snapshot.disk.is_empty() {
            snapshot.disk.push(self.blank_disk(snapshot.shape).await?);
        }
        let (store, state) = (self.store.clone(), memory.state.clone());
        let state =
            blocking(move || store.state(&state)).await.map_err(|error| Error::of_store(error.into()))?;
        snapshot.memory = Some(memory);
        self.logins.fetch(&snapshot.image).await?;
        lock(&self.recent_layers).add(&snapshot);
        timer.end("store");

        let _turn = self.starts.admit(project).await?;
        timer.end("queue");
        let launched = self.launch(id, snapshot, Origin::State(&state), identity, uplink, timer).await;
        let mut machine = launched.map_err(Error::of_store)?;
        if let Uplink::Kept(_) = uplink {
            // The guest may have answered on its connections already, so it must not be restored a second time.
            if let Err(error) = machine.wake().await {
                tracing::error!("the VM {id} runs, but did not wake: {error:#}");
            }
            return Ok(machine);
        }
        let ready = async {
            machine.wake().await?;
            if let Some(memory) = &machine.origin.memory {
                self.working_sets.learn(memory, &machine.vm).await;
            }
            if from_blank { machine.mount().await } else { Ok(()) }
        };
        let ready = self.volumes.unless_stalled(id, ready).await;
        if let Err(error) = ready.unwrap_or_else(|stall| Err(Error::of_store(stall.into()))) {
            self.stop(machine).await;
            return Err(error);
        }
        timer.end("guest");
        Ok(machine)
    }

    /// Stores what changed since the machine's last capture, and leaves it standing still, maybe on failure too.
    pub(crate) async fn capture(
        &self,
        machine: &mut Machine,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> anyhow::Result<Snapshot> {
        self.volumes.check_for_capture()?;
        if keep == Keep::DiskOnly {
            machine.freeze_disk().await?;
            timer.end("guest");
        }
        machine.stand_still().await?;
        let mut saved = match keep {
            Keep::Everything => Some(machine.vm.save().await?),
            Keep::DiskOnly => None,
        };
        timer.end("vmm");
        if let Some(memory) = saved.as_mut().and_then(|saved| saved.unwritten.take()) {
            self.volumes.copy_changes(&machine.id, memory).await.context("store the guest's memory")?;
        }
        machine.vm.flush_disk().await?;
        let Sealed { layers: Layers { disk, memory: layers }, added } =
            self.volumes.seal(&machine.id).await?;
        timer.end("volumes");
        let Some(Saved { state, .. }) = saved else {
            return Ok(Snapshot {
                disk,
                memory: None,
                added: Added { memory_bytes: 0, ..added },
                ..machine.origin.clone()
            });
        };
        let store = self.store.clone();
        let state = blocking(move || store.put_state(state.into())).await?;
        let (platform, modules) = (machine.vm.platform().clone(), machine.modules.clone());
        let memory = Memory { layers, state, platform, modules, is_synced: false };
        let captured = Snapshot { disk, memory: Some(memory), added, ..machine.origin.clone() };
        lock(&self.recent_layers).add(&captured);
        Ok(captured)
    }

    pub(crate) async fn stop(&self, machine: Machine) {
        // First, because a VMM may be slow to die.
        drop(machine.link);
        self.volumes.unblocking(&machine.id, machine.vm.kill()).await;
        self.release(&machine.id).await;
        drop(machine.lock);
    }

    pub(crate) async fn release(&self, id: &Id) {
        self.room.leave(id);
        let removed = self.volumes.unblocking(id, Vm::remove(&self.directory(id))).await;
        if let Err(error) = removed.and(self.volumes.detach(id).await) {
            tracing::error!("cannot clean up after {id}: {error:#}");
        }
    }

    pub(crate) fn directory(&self, id: &Id) -> PathBuf {
        self.vms.join(id.as_str())
    }

    /// Of every VM on the host, whichever process runs it.
    pub(crate) fn directories(&self) -> io::Result<Vec<Id>> {
        let entries = std::fs::read_dir(&self.vms)?.flatten();
        Ok(entries.flat_map(|entry| Id::try_from(entry.file_name().display().to_string())).collect())
    }
}
