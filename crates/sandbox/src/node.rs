//! The two verbs: `restore` turns a snapshot into a machine, and `capture` a machine into a snapshot.

use std::io::Write;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;

use aenv_catalog::{Egress, Keep, Sandbox};
use aenv_net::{Namespace, Network};
use aenv_protocol::control::Identity;
use aenv_store::{Added, Id, Memory, Platform, Shelf, Snapshot, Store};
use aenv_vmm::{Guest, Origin, Spec, Vm, Vmm};
use aenv_volume::{Attach, Layers, Sealed, Volumes};
use anyhow::Context;
use tempfile::NamedTempFile;
use tokio::sync::Semaphore;

use crate::blank::Blanks;
use crate::machine::{Machine, identity};
use crate::{Error, Result, blocking, modules};

pub struct NodeConfig {
    /// Tells this server from others that use the store.
    pub id: Id,
    pub store: Store,
    pub vmm: Arc<dyn Vmm>,
    pub guest: Guest,
    pub network: Network,
    /// Gets a directory for each VM.
    pub vms: PathBuf,
    pub scratch: PathBuf,
    /// Where the volume server runs, and how to start one there.
    pub volume_server: (PathBuf, Command),
}

/// This host's means of running VMs.
pub struct Node {
    pub(crate) id: Id,
    pub(crate) store: Store,
    pub(crate) guest: Guest,
    pub(crate) platform: Platform,
    pub(crate) scratch: PathBuf,
    pub(crate) blanks: Blanks,
    volumes: Arc<Volumes>,
    network: Network,
    vmm: Arc<dyn Vmm>,
    vms: PathBuf,
    /// Starting more at once than the CPUs can serve only makes every start slow.
    starts: Semaphore,
}

impl Node {
    /// Adopts the volume server, or starts one.
    pub async fn open(config: NodeConfig) -> anyhow::Result<Self> {
        let NodeConfig {
            id,
            store,
            vmm,
            guest,
            network,
            vms,
            scratch,
            volume_server: (directory, mut command),
        } = config;
        std::fs::create_dir_all(&vms)?;
        let volumes = match Volumes::adopt(&directory).await? {
            Some(volumes) => volumes,
            None => {
                // They have lost their disks and memory, and would keep the dead server's devices busy.
                for entry in std::fs::read_dir(&vms)? {
                    Vm::remove(&entry?.path()).await?;
                }
                Volumes::start(&directory, &mut command).await?
            }
        };
        let volumes = Arc::new(volumes);
        let platform = aenv_vmm::platform(&*vmm);
        let starts = Semaphore::new(2 * std::thread::available_parallelism()?.get());
        Ok(Self {
            id,
            store,
            guest,
            platform,
            scratch,
            blanks: Blanks::default(),
            volumes,
            network,
            vmm,
            vms,
            starts,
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

    /// Removes what the node has put on the host. It ends the machines that are left.
    pub async fn close(&self) -> anyhow::Result<()> {
        self.sweep(|_| false).await?;
        self.volumes.shut_down().await?;
        Ok(self.network.close()?)
    }

    pub(crate) async fn manifest(&self, id: &Id) -> anyhow::Result<Snapshot> {
        let (store, id) = (self.store.clone(), id.clone());
        blocking(move || store.manifest(&id)).await
    }

    /// A snapshot with no memory starts from a blank. A failure leaves nothing behind.
    pub(crate) async fn restore(
        &self,
        id: &Id,
        mut snapshot: Snapshot,
        identity: Identity,
        egress: &Egress,
    ) -> Result<Machine> {
        let from_blank = snapshot.memory.is_none();
        let memory = match snapshot.memory.take() {
            Some(memory) => memory,
            None => self.blank_memory(snapshot.shape).await?,
        };
        if memory.platform != self.platform {
            return Err(Error::Invalid(format!(
                "its memory was captured by {}, and this server runs {}: use a server like the first, or resume \
                 a paused sandbox from its disk alone with memory=false (`aenv resume --no-memory`)",
                memory.platform, self.platform
            )));
        }
        if snapshot.disk.is_empty() {
            snapshot.disk.push(self.blank_disk(snapshot.shape).await?);
        }
        let state = self.state_file(memory.state.clone()).await?;
        snapshot.memory = Some(memory);

        let _turn = self.starts.acquire().await;
        let mut machine = self.launch(id, snapshot, Origin::State(state.path()), identity, egress).await?;
        let ready = async {
            machine.wake().await?;
            if from_blank { machine.mount().await } else { Ok(()) }
        };
        if let Err(error) = ready.await {
            self.stop(machine).await;
            return Err(error.into());
        }
        Ok(machine)
    }

    /// Stores what changed since the machine's last capture, and leaves it standing still, even on failure.
    pub(crate) async fn capture(&self, machine: &mut Machine, keep: Keep) -> anyhow::Result<Snapshot> {
        if keep == Keep::DiskOnly {
            machine.freeze_disk().await?;
        }
        machine.stand_still().await?;
        let state_file = match keep {
            Keep::Everything => Some(machine.vm.save().await?),
            Keep::DiskOnly => None,
        };
        machine.vm.flush_disk().await?;
        let Sealed { layers: Layers { disk, memory: layers }, added } =
            self.volumes.seal(&machine.id).await?;
        let Some(state_file) = state_file else {
            return Ok(Snapshot {
                disk,
                memory: None,
                added: Added { memory_bytes: 0, ..added },
                ..machine.origin.clone()
            });
        };
        let (store, state) = (self.store.clone(), Id::random());
        let state =
            blocking(move || store.put_file(Shelf::States, &state, &state_file).map(|()| state)).await?;
        let (platform, modules) = (machine.vm.platform().clone(), machine.modules.clone());
        let memory = Memory { layers, state, platform, modules };
        Ok(Snapshot { disk, memory: Some(memory), added, ..machine.origin.clone() })
    }

    pub(crate) async fn stop(&self, machine: Machine) {
        machine.agent.disconnect();
        machine.vm.kill().await;
        self.release(&machine.id).await;
    }

    pub(crate) async fn launch(
        &self,
        id: &Id,
        snapshot: Snapshot,
        origin: Origin<'_>,
        identity: Identity,
        egress: &Egress,
    ) -> anyhow::Result<Machine> {
        let shape = snapshot.shape;
        let memory = snapshot.memory.as_ref().map(|memory| memory.layers.clone()).unwrap_or_default();
        let modules = snapshot.memory.as_ref().and_then(|memory| memory.modules.clone());
        let volumes = Attach {
            image: snapshot.image.placements(modules.as_ref()),
            layers: Layers { disk: snapshot.disk.clone(), memory },
            disk_size: shape.disk_bytes(),
            memory_size: shape.memory_bytes(),
            keep_memory: snapshot.memory.as_ref().is_some_and(|memory| self.blanks.includes(memory)),
        };
        let namespace =
            Arc::new(Namespace::create().context("create a network namespace (see `aenv doctor`)")?);
        let (files, egress) =
            tokio::join!(self.volumes.attach(id, volumes), self.connect(&namespace, egress));
        let started = async {
            let (files, egress) = (files?, egress?);
            let (image, disk, memory, changes) = (&files.image, &files.disk, &files.memory, &files.changes);
            let spec = Spec {
                origin,
                vcpus: shape.vcpus,
                memory_mib: shape.memory_mib,
                image,
                disk,
                memory,
                changes,
            };
            let vm = Vm::start(self.vmm.clone(), &self.directory(id), namespace, &spec).await?;
            modules::record(&self.directory(id), modules.as_ref())?;
            anyhow::Ok((vm, egress))
        };
        match started.await {
            Ok((vm, egress)) => Ok(Machine::new(id, vm, egress, snapshot, modules, identity)),
            Err(error) => {
                self.release(id).await;
                Err(error)
            }
        }
    }

    /// The machine that an earlier server left running for `sandbox`, if it still runs.
    pub(crate) async fn adopt(&self, sandbox: &Sandbox) -> anyhow::Result<Option<Machine>> {
        let Some(vm) = Vm::adopt(self.vmm.clone(), &self.directory(&sandbox.id)).await? else {
            return Ok(None);
        };
        // Only now: the power cut that ended a VM may have taken its manifest too.
        let origin = Snapshot { shape: sandbox.settings.shape, ..self.manifest(&sandbox.snapshot).await? };
        let identity = identity(sandbox, &origin);
        let egress = self.connect(vm.namespace(), &sandbox.settings.egress).await?;
        let modules = modules::recorded(&self.directory(&sandbox.id))?;
        Ok(Some(Machine::new(&sandbox.id, vm, egress, origin, modules, identity)))
    }

    /// Ends what an earlier server left of every machine that is not `wanted`.
    pub(crate) async fn sweep(&self, wanted: impl Fn(&Id) -> bool) -> anyhow::Result<()> {
        let mut ids = self.volumes.status().await?.owners;
        for entry in std::fs::read_dir(&self.vms).context("list VMs")? {
            ids.extend(Id::try_from(entry?.file_name().display().to_string()).ok());
        }
        for id in ids.iter().filter(|id| !wanted(id)) {
            self.release(id).await;
        }
        Ok(())
    }

    async fn state_file(&self, id: Id) -> anyhow::Result<NamedTempFile> {
        let (store, scratch) = (self.store.clone(), self.scratch.clone());
        blocking(move || {
            let mut file = NamedTempFile::new_in(scratch)?;
            file.write_all(&store.state(&id)?).map(|()| file)
        })
        .await
    }

    async fn connect(&self, namespace: &Arc<Namespace>, egress: &Egress) -> anyhow::Result<aenv_net::Egress> {
        let connecting = self.network.connect(namespace.clone(), egress.policy(), egress.resolved.clone());
        connecting.await.context("connect the sandbox to the network (see `aenv doctor`)")
    }

    async fn release(&self, id: &Id) {
        let removed = Vm::remove(&self.directory(id)).await;
        if let Err(error) = removed.and(self.volumes.detach(id).await.map_err(Into::into)) {
            tracing::error!("cannot clean up after {id}: {error:#}");
        }
    }

    fn directory(&self, id: &Id) -> PathBuf {
        self.vms.join(id.as_str())
    }
}
