//! The VMs on this host, whichever process runs them.
//!
//! Each VM has a directory that is named by its ID. A sandbox has a symbolic link to its VM's directory, so that the
//! next process can find the VM after a reload or a crash. Release 0.1.0 named the directory after the sandbox instead.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use aenv_storaged::StorageClient;
use aenv_types::{Id, ImageLayer, SandboxId, Snapshot, VmId};
use aenv_vmm::{Vm, Vmm};
use serde::{Deserialize, Serialize};

use crate::locks::{Lock, Locks, Subject};

/// The snapshot that the VM was restored from, with the base snapshot's memory if it had none.
const ORIGIN: &str = "origin.json";
/// A VM that release 0.1.0 started has no origin. It has this file, which names its kernel's modules.
const MODULES: &str = "modules.json";

pub struct Inventory {
    directory: PathBuf,
    locks: Arc<Locks>,
    storage: Arc<StorageClient>,
}

/// This process's hold on one VM. Once it is dropped, the VM counts as [unattended](Inventory::unattended).
pub(crate) struct Entry {
    pub(crate) inventory: Arc<Inventory>,
    pub(crate) id: VmId,
    pub(crate) sandbox: Option<SandboxId>,
    _lock: Lock,
}

impl Inventory {
    /// Adopts the storage daemon in `daemon_directory`, or starts one with `daemon`.
    pub(crate) async fn open(
        directory: PathBuf,
        locks: Arc<Locks>,
        vmm: &dyn Vmm,
        (daemon_directory, daemon): (PathBuf, Command),
    ) -> anyhow::Result<Arc<Self>> {
        fs::create_dir_all(&directory)?;
        // Without a daemon the VMs have lost their disks and memory, and they would keep its devices busy.
        let remove_all = async {
            for entry in fs::read_dir(&directory)? {
                let path = entry?.path();
                if path.is_symlink() { fs::remove_file(path)? } else { Vm::remove(&path).await? }
            }
            Ok(())
        };
        let storage = Arc::new(StorageClient::open(daemon_directory, daemon, remove_all).await?);
        for entry in fs::read_dir(&directory)? {
            Vm::check_adoptable(vmm, &entry?.path())?;
        }
        Ok(Arc::new(Self { directory, locks, storage }))
    }

    pub fn locks(&self) -> &Arc<Locks> {
        &self.locks
    }

    pub fn storage(&self) -> &Arc<StorageClient> {
        &self.storage
    }

    /// Fails if another process holds the VM.
    pub(crate) fn hold(self: &Arc<Self>, id: VmId, sandbox: Option<SandboxId>) -> io::Result<Entry> {
        let lock = self.locks.try_lock(Subject::Vm(&id))?;
        Ok(Entry { inventory: self.clone(), id, sandbox, _lock: lock })
    }

    pub fn vm_of(&self, sandbox: &SandboxId) -> Option<VmId> {
        let path = self.path(sandbox);
        match fs::read_link(&path) {
            Ok(target) => id_of(&target),
            Err(_) => id_of(&path).filter(|_| path.exists()),
        }
    }

    /// Names the sandbox of each of `vms`. A VM that has no link goes by its own ID.
    pub fn owners(&self, vms: impl IntoIterator<Item = VmId>) -> io::Result<Vec<SandboxId>> {
        let link = |path: PathBuf| Some((id_of(&fs::read_link(&path).ok()?)?, id_of(&path)?));
        let mut links: HashMap<VmId, SandboxId> = self.paths()?.filter_map(link).collect();
        Ok(vms.into_iter().map(|vm| links.remove(&vm).unwrap_or_else(|| Id::from(vm).into())).collect())
    }

    /// With `thoroughly`, this includes the VMs of which only the storage daemon has something left.
    pub async fn vms(&self, thoroughly: bool) -> io::Result<HashSet<VmId>> {
        let resolve = |path: PathBuf| id_of(&fs::read_link(&path).unwrap_or(path));
        let mut vms: HashSet<_> = self.paths()?.filter_map(resolve).collect();
        if thoroughly {
            vms.extend(self.storage.status().await?.owners);
        }
        Ok(vms)
    }

    /// The [owners](Self::owners) of the VMs that no process looks after.
    pub async fn unattended(&self, thoroughly: bool) -> io::Result<Vec<SandboxId>> {
        let mut vms = self.vms(thoroughly).await?;
        // The locks are tested before the links are read, because a VM gets its link only while it is locked.
        vms.retain(|vm| !self.locks.is_held(Subject::Vm(vm)));
        if vms.is_empty() { Ok(Vec::new()) } else { self.owners(vms) }
    }

    /// The directory in `/proc` of each VMM that runs.
    pub(crate) async fn processes(&self) -> io::Result<HashMap<VmId, PathBuf>> {
        let process = |vm: VmId| Vm::process_in(&self.path(&vm)).map(|process| (vm, process));
        Ok(self.vms(false).await?.into_iter().filter_map(process).collect())
    }

    /// Kills the VMM, and leaves the rest to the task that watches it.
    pub fn kill(&self, vm: &VmId) -> io::Result<()> {
        Vm::start_kill_in(&self.path(vm))
    }

    /// Ends the VM that [`Self::owners`] names so, and removes all that is left of it.
    pub async fn remove(&self, owner: &SandboxId) {
        let vm = self.vm_of(owner).unwrap_or_else(|| Id::from(owner.clone()).into());
        // A VMM may be slow to die, and no sweep need come back for it meanwhile.
        let _lock = self.locks.try_lock(Subject::Vm(&vm));
        self.remove_vm(&vm, Some(owner)).await;
    }

    async fn remove_vm(&self, vm: &VmId, sandbox: Option<&SandboxId>) {
        let removed = self.storage.unblocking(vm, Vm::remove(&self.path(vm))).await;
        if let Err(error) = removed.and(self.storage.detach(vm).await) {
            tracing::error!("cannot clean up after the VM {vm}: {error:#}");
        }
        if let Some(sandbox) = sandbox.filter(|sandbox| self.vm_of(sandbox).as_ref() == Some(vm)) {
            let _ = fs::remove_file(self.path(sandbox));
        }
    }

    pub(crate) fn origin(&self, vm: &VmId) -> Option<Snapshot> {
        let document: Versioned<_> =
            serde_json::from_slice(&fs::read(self.path(vm).join(ORIGIN)).ok()?).ok()?;
        (document.version == 1).then_some(document.content)
    }

    /// The modules of the kernel that the VM runs. A VM that has not been loaded has none.
    pub(crate) fn modules(&self, vm: &VmId) -> Option<ImageLayer> {
        match self.origin(vm) {
            Some(origin) => origin.memory?.modules,
            None => serde_json::from_slice(&fs::read(self.path(vm).join(MODULES)).ok()?).ok()?,
        }
    }

    fn path(&self, id: &Id) -> PathBuf {
        self.directory.join(id.as_str())
    }

    fn paths(&self) -> io::Result<impl Iterator<Item = PathBuf>> {
        Ok(fs::read_dir(&self.directory)?.flatten().map(|entry| entry.path()))
    }
}

impl Entry {
    pub(crate) fn directory(&self) -> PathBuf {
        self.inventory.path(&self.id)
    }

    /// The sandbox's link, which leads to whichever VM the sandbox has at the time.
    pub(crate) fn sandbox_path(&self) -> PathBuf {
        self.inventory.path(self.sandbox.as_deref().unwrap_or(&self.id))
    }

    /// Makes the VM the sandbox's. From then on a kill finds it, even if it interrupts the start.
    pub(crate) async fn assign(&mut self, sandbox: &SandboxId) -> io::Result<()> {
        if self.inventory.vm_of(sandbox).is_some() {
            // An earlier start or stop was cut short.
            self.inventory.remove(sandbox).await;
        }
        self.sandbox = Some(sandbox.clone());
        std::os::unix::fs::symlink(self.id.as_str(), self.inventory.path(sandbox))
    }

    /// This lets another process adopt the VM without the store.
    pub(crate) fn record_origin(&self, origin: &Snapshot) -> io::Result<()> {
        let partial = self.directory().join("origin.partial");
        fs::write(&partial, serde_json::to_vec(&Versioned { version: 1, content: origin })?)?;
        fs::rename(partial, self.directory().join(ORIGIN))
    }

    /// Kills `vm`, and removes all that is left of it.
    pub(crate) async fn remove(self, vm: Option<Vm>) {
        if let Some(vm) = vm {
            self.inventory.storage.unblocking(&self.id, vm.kill()).await;
        }
        self.inventory.remove_vm(&self.id, self.sandbox.as_ref()).await;
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

fn id_of<T: TryFrom<String>>(path: &Path) -> Option<T> {
    path.file_name()?.display().to_string().try_into().ok()
}
