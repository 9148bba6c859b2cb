//! Passing a running VM from one process to the next. All that this takes is in the VM's directory, so it needs no store.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use aenv_types::{Id, ImageLayer, Sandbox, Snapshot};
use aenv_vmm::Vm;
use anyhow::Context;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::link::Link;
use crate::locks::Subject;
use crate::machine::{Machine, identity};
use crate::{Agent, Error, Node, Result};

/// The snapshot that the VM was restored from, with the base snapshot's memory if it had none.
const ORIGIN: &str = "origin.json";
/// The sandbox's record, while a write to the catalog has failed and may have taken effect all the same.
const UNCONFIRMED: &str = "unconfirmed.json";
/// In place of its origin, a VM that release 0.1.0 started has only this, which names its kernel's modules.
const MODULES: &str = "modules.json";
const MANIFEST_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) enum Adoption {
    Done(Box<Machine>),
    /// No VM runs in its directory.
    Gone,
    /// The VM runs, but the snapshot that its captures build on is damaged.
    Damaged(anyhow::Error),
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    content: T,
}

impl Node {
    pub(crate) fn record_origin(&self, id: &Id, origin: &Snapshot) -> io::Result<()> {
        write(&self.directory(id).join(ORIGIN), origin)
    }

    /// Whoever adopts the VM then believes this record, and not a pause in the catalog that the guest has run past.
    pub(crate) fn keep_unconfirmed(&self, sandbox: &Sandbox) -> io::Result<()> {
        write(&self.directory(&sandbox.id).join(UNCONFIRMED), sandbox)
    }

    pub(crate) fn unconfirmed(&self, id: &Id) -> Option<Sandbox> {
        read(&self.directory(id).join(UNCONFIRMED))
    }

    pub(crate) fn confirm(&self, id: &Id) {
        let _ = fs::remove_file(self.directory(id).join(UNCONFIRMED));
    }

    /// Takes over the machine that another process, or a task that failed, has left for `sandbox`.
    pub(crate) async fn adopt(&self, sandbox: &Sandbox) -> Result<Adoption> {
        let id = &sandbox.id;
        let lock = self.locks.try_lock(Subject::Machine(id)).context("lock the VM")?;
        let Some(vm) = Vm::adopt(self.vmm.clone(), &self.directory(id))? else { return Ok(Adoption::Gone) };
        let origin = match self.origin_of(sandbox).await {
            Err(Error::Failed(error)) if error.downcast_ref().is_some_and(aenv_store::is_damage) => {
                return Ok(Adoption::Damaged(error));
            }
            origin => origin?,
        };
        let agent = Agent::new(vm.namespace().clone()).shared_with_old_processes(id, &self.locks);
        let link = Link::connect(self.network(), &self.locks, agent, &sandbox.settings.egress).await?;
        let identity = identity(sandbox, &origin);
        let machine = Machine::new((id, lock), vm, link, origin, self.modules_of(id), identity);
        self.room.adopt(&machine);
        Ok(Adoption::Done(machine.maybe_squeezed().into()))
    }

    /// Leaves the machine running, for [`Self::adopt`].
    pub(crate) fn leave(&self, machine: Machine) {
        self.room.leave(&machine.id);
        if let Some(link) = Arc::into_inner(machine.link) {
            link.leave(&machine.id, machine.vm.process(), self.directory(&machine.id), self.locks.clone());
        }
    }

    /// Whatever has a directory here and no task in any process. With `thoroughly`, also what has only volumes.
    pub(crate) async fn unattended(&self, thoroughly: bool) -> io::Result<HashSet<Id>> {
        let mut ids = HashSet::from_iter(self.directories()?);
        if thoroughly {
            ids.extend(self.volumes.status().await?.owners);
        }
        ids.retain(|id| !self.locks.is_held(Subject::Machine(id)));
        Ok(ids)
    }

    /// Those of the kernel that the VM runs. One that has not been loaded has none.
    pub(crate) fn modules_of(&self, id: &Id) -> Option<ImageLayer> {
        let directory = self.directory(id);
        match read::<Snapshot>(&directory.join(ORIGIN)) {
            Some(origin) => origin.memory?.modules,
            None => serde_json::from_slice(&fs::read(directory.join(MODULES)).ok()?).ok()?,
        }
    }

    async fn origin_of(&self, sandbox: &Sandbox) -> Result<Snapshot> {
        if let Some(origin) = read(&self.directory(&sandbox.id).join(ORIGIN)) {
            return Ok(origin);
        }
        let manifest = tokio::time::timeout(MANIFEST_TIMEOUT, self.manifest(&sandbox.snapshot)).await;
        let manifest =
            manifest.map_err(|_| Error::StoreAway("the store does not answer: try again".into()))??;
        Ok(Snapshot { shape: sandbox.settings.shape, ..manifest })
    }
}

fn write(path: &Path, content: &impl Serialize) -> io::Result<()> {
    let partial = path.with_extension("partial");
    fs::write(&partial, serde_json::to_vec(&Versioned { version: 1, content })?)?;
    fs::rename(partial, path)
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let document: Versioned<T> = serde_json::from_slice(&fs::read(path).ok()?).ok()?;
    (document.version == 1).then_some(document.content)
}
