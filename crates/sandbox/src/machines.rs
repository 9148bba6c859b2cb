//! How a sandbox's task reaches VMs. `aenv_machine` says what each call does, and the task's tests and
//! the cluster's simulation have fakes.

use std::sync::Arc;

use aenv_machine::{
    Addition, Adoption, Grant, LinkHandle, MachineHandle, Machines, PhaseTimer, Purpose, Source, Start,
    Uplink, identity,
};
use aenv_types::{Keep, ManifestId, Memory, Sandbox, SandboxId};
use anyhow::Context;
use async_trait::async_trait;

use crate::error::{Error, Result};

#[async_trait]
pub trait MachineProvider: Send + Sync + 'static {
    type Link: LinkHandle;
    type Machine: MachineHandle<Link = Self::Link>;

    async fn acquire(
        &self,
        sandbox: &Sandbox,
        source: Source,
        kept: Option<&Self::Link>,
        timer: &mut PhaseTimer,
    ) -> Result<(Self::Machine, Option<ManifestId>)>;
    async fn capture(
        &self,
        machine: &mut Self::Machine,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<ManifestId>;
    async fn prepare_join(&self, machine: &Self::Machine, addition: &Addition) -> Result<Option<ManifestId>>;
    async fn join(&self, machine: &mut Self::Machine, addition: &Addition) -> Result<()>;
    async fn set_up(&self, machine: &mut Self::Machine) -> Result<()>;
    async fn keep(&self, machine: &mut Self::Machine) -> bool;
    async fn resume_kept(
        &self,
        machine: &mut Self::Machine,
        sandbox: &Sandbox,
        source: &Source,
    ) -> Result<()>;
    async fn adopt(&self, sandbox: &Sandbox) -> Result<Adoption<Self::Machine>>;
    /// Whether anything of a VM of the sandbox's is on the host.
    fn has_vm(&self, id: &SandboxId) -> bool;
    async fn remove(&self, id: &SandboxId);
    async fn wait_for_room(&self, is_urgent: bool);
    fn check_platform(&self, memory: &Memory) -> Result<()>;
    fn check_not_draining(&self) -> Result<()>;
}

#[async_trait]
impl MachineProvider for Machines {
    type Link = Arc<aenv_machine::Link>;
    type Machine = aenv_machine::Machine;

    async fn acquire(
        &self,
        Sandbox { id, project, settings, .. }: &Sandbox,
        mut source: Source,
        kept: Option<&Self::Link>,
        timer: &mut PhaseTimer,
    ) -> Result<(Self::Machine, Option<ManifestId>)> {
        source.snapshot.shape = settings.shape;
        let start = Start {
            purpose: Purpose::Sandbox(&Grant::new(project, id, settings)),
            identity: identity(id, settings, &source.snapshot.image.defaults),
            uplink: kept.map_or(Uplink::New(&settings.egress), Uplink::Kept),
        };
        Ok(self.acquire(start, source, timer).await?)
    }

    async fn capture(
        &self,
        machine: &mut Self::Machine,
        keep: Keep,
        timer: &mut PhaseTimer,
    ) -> Result<ManifestId> {
        let snapshot = self.capture(machine, keep, timer).await?;
        Ok(self.store().put_manifest(&snapshot).context("store the manifest")?)
    }

    async fn prepare_join(&self, machine: &Self::Machine, addition: &Addition) -> Result<Option<ManifestId>> {
        Ok(self.prepare_join(machine, addition).await?)
    }

    async fn join(&self, machine: &mut Self::Machine, addition: &Addition) -> Result<()> {
        Ok(self.join(machine, addition).await?)
    }

    async fn set_up(&self, machine: &mut Self::Machine) -> Result<()> {
        Ok(self.set_up(machine).await?)
    }

    async fn keep(&self, machine: &mut Self::Machine) -> bool {
        self.keep(machine).await
    }

    async fn resume_kept(
        &self,
        machine: &mut Self::Machine,
        sandbox: &Sandbox,
        source: &Source,
    ) -> Result<()> {
        let identity = identity(&sandbox.id, &sandbox.settings, &source.snapshot.image.defaults);
        let grant = Grant::new(&sandbox.project, &sandbox.id, &sandbox.settings);
        Ok(self.resume_kept(machine, identity, grant).await?)
    }

    async fn adopt(&self, sandbox: &Sandbox) -> Result<Adoption> {
        Ok(self.adopt(sandbox).await?)
    }

    fn has_vm(&self, id: &SandboxId) -> bool {
        self.inventory().vm_of(id).is_some()
    }

    async fn remove(&self, id: &SandboxId) {
        self.inventory().remove(id).await;
    }

    async fn wait_for_room(&self, is_urgent: bool) {
        self.budget().wait_for_room(is_urgent).await;
    }

    fn check_platform(&self, memory: &Memory) -> Result<()> {
        Ok(self.check_platform(memory)?)
    }

    fn check_not_draining(&self) -> Result<()> {
        if self.is_draining() { Err(Error::Draining) } else { Ok(()) }
    }
}
