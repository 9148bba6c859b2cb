//! How a sandbox's task reaches VMs. `aenv_machine` says what each call does, and the task's tests have a fake.

use std::sync::Arc;

use aenv_machine::{Adoption, Agent, Machines, PhaseTimer, Purpose, Source, Start, Uplink, identity};
use aenv_types::{Egress, Keep, ManifestId, Memory, Resolved, Sandbox, SandboxId};
use aenv_vmm::Exit;
use anyhow::Context;
use async_trait::async_trait;

use crate::error::{Error, Result};

#[async_trait]
pub(crate) trait MachineProvider: Send + Sync + 'static {
    type Link: Link;
    type Machine: Machine<Link = Self::Link>;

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
    async fn adopt(&self, sandbox: &Sandbox) -> Result<Adoption<Self::Machine>>;
    /// Whether anything of a VM of the sandbox's is on the host.
    fn has_vm(&self, id: &SandboxId) -> bool;
    async fn remove(&self, id: &SandboxId);
    fn unconfirmed(&self, id: &SandboxId) -> Option<Sandbox>;
    fn set_unconfirmed(&self, id: &SandboxId, record: Option<&Sandbox>) -> std::io::Result<()>;
    async fn wait_for_room(&self, is_urgent: bool);
    fn check_platform(&self, memory: &Memory) -> Result<()>;
    fn check_not_draining(&self) -> Result<()>;
}

#[async_trait]
pub(crate) trait Machine: Send + Sync + 'static {
    type Link;

    fn link(&self) -> &Self::Link;
    fn has_exited(&self) -> bool;
    async fn exited(&self) -> Exit;
    async fn eviction_requested(&self) -> bool;
    async fn fault(&self) -> Option<String>;
    async fn resume(&mut self) -> anyhow::Result<()>;
    async fn throttle(&mut self, cause: &Error);
    async fn set_balloon(&mut self, mib: u32) -> anyhow::Result<()>;
    async fn stop(self);
    fn leave(self);
}

#[async_trait]
pub(crate) trait Link: Clone + Send + Sync + 'static {
    /// Only a fake has no agent.
    fn agent(&self) -> Option<&Agent>;
    async fn enforce(&self, rules: &Egress) -> anyhow::Result<()>;
    async fn resolved(&self) -> Resolved;
    async fn name_resolved(&self);
    fn prolong_connections(&self);
}

#[async_trait]
impl MachineProvider for Machines {
    type Link = Arc<aenv_machine::Link>;
    type Machine = aenv_machine::Machine;

    async fn acquire(
        &self,
        Sandbox { id, project, settings, .. }: &Sandbox,
        source: Source,
        kept: Option<&Self::Link>,
        timer: &mut PhaseTimer,
    ) -> Result<(Self::Machine, Option<ManifestId>)> {
        let start = Start {
            purpose: Purpose::Sandbox(project, id),
            identity: identity(id, settings, &source.snapshot.image.defaults),
            uplink: kept.map_or(Uplink::New(&settings.egress), Uplink::Kept),
        };
        Ok(self.acquire(start, source.with_shape(settings.shape), timer).await?)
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

    async fn adopt(&self, sandbox: &Sandbox) -> Result<Adoption> {
        Ok(self.adopt(sandbox).await?)
    }

    fn has_vm(&self, id: &SandboxId) -> bool {
        self.inventory().vm_of(id).is_some()
    }

    async fn remove(&self, id: &SandboxId) {
        self.inventory().remove(id).await;
    }

    fn unconfirmed(&self, id: &SandboxId) -> Option<Sandbox> {
        self.inventory().unconfirmed(id)
    }

    fn set_unconfirmed(&self, id: &SandboxId, record: Option<&Sandbox>) -> std::io::Result<()> {
        self.inventory().set_unconfirmed(id, record)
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

#[async_trait]
impl Machine for aenv_machine::Machine {
    type Link = Arc<aenv_machine::Link>;

    fn link(&self) -> &Self::Link {
        self.link()
    }

    fn has_exited(&self) -> bool {
        self.vm().has_exited()
    }

    async fn exited(&self) -> Exit {
        self.vm().exited().await
    }

    async fn eviction_requested(&self) -> bool {
        self.eviction().requested().await
    }

    async fn fault(&self) -> Option<String> {
        self.fault().await
    }

    async fn resume(&mut self) -> anyhow::Result<()> {
        self.resume().await
    }

    async fn throttle(&mut self, cause: &Error) {
        self.throttle(cause).await;
    }

    async fn set_balloon(&mut self, mib: u32) -> anyhow::Result<()> {
        self.set_balloon(mib).await
    }

    async fn stop(self) {
        self.stop().await;
    }

    fn leave(self) {
        self.leave();
    }
}

#[async_trait]
impl Link for Arc<aenv_machine::Link> {
    fn agent(&self) -> Option<&Agent> {
        Some((**self).agent())
    }

    async fn enforce(&self, rules: &Egress) -> anyhow::Result<()> {
        (**self).enforce(rules).await
    }

    async fn resolved(&self) -> Resolved {
        (**self).resolved().await
    }

    async fn name_resolved(&self) {
        (**self).name_resolved().await;
    }

    fn prolong_connections(&self) {
        (**self).prolong_connections();
    }
}
