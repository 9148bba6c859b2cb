//! VMs that start and stop in no time. A capture stores a manifest, but no layers.

use std::fmt::Display;
use std::future::pending;
use std::sync::{Arc, Mutex};

use aenv_machine::{Addition, Adoption, Agent, LinkHandle, MachineHandle, Measurement, PhaseTimer, Source};
use aenv_sandbox::{MachineProvider, Result};
use aenv_store::Store;
use aenv_sync::lock;
use aenv_types::{
    Egress, Keep, Load, ManifestId, Memory, RecentLayers, Resolved, Sandbox, SandboxId, Snapshot,
};
use aenv_vmm::Exit;
use anyhow::{Context, anyhow};
use async_trait::async_trait;
use tokio::task::JoinHandle;

const NODE_BYTES: u64 = 256 << 30;
const VM_BYTES: u64 = 32 << 20;

pub(super) struct FakeMachines {
    store: Store,
    layers: Mutex<RecentLayers>,
    /// Each VM holds a clone.
    vms: Arc<()>,
}

pub(super) struct FakeMachine {
    snapshot: Snapshot,
    _counted: Arc<()>,
}

#[derive(Clone)]
pub(super) struct NoLink;

impl FakeMachines {
    pub(super) fn new(store: Store) -> Self {
        Self { store, layers: Mutex::default(), vms: Arc::default() }
    }

    pub(super) fn load(&self) -> Load {
        let vms = Arc::strong_count(&self.vms) - 1;
        let free_bytes = NODE_BYTES.saturating_sub(vms as u64 * VM_BYTES);
        Load { vms, free_bytes, layers: lock(&self.layers).sketch(), is_draining: false }
    }
}

fn unsupported<T>() -> Result<T> {
    Err(anyhow!("a simulated VM cannot do this").into())
}

#[async_trait]
impl MachineProvider for FakeMachines {
    type Link = NoLink;
    type Machine = FakeMachine;

    async fn acquire(
        &self,
        _: &Sandbox,
        source: Source,
        _: Option<&NoLink>,
        _: &mut PhaseTimer,
    ) -> Result<(FakeMachine, Option<ManifestId>)> {
        lock(&self.layers).add(&source.snapshot);
        Ok((FakeMachine { snapshot: source.snapshot, _counted: self.vms.clone() }, None))
    }

    async fn capture(&self, machine: &mut FakeMachine, _: Keep, _: &mut PhaseTimer) -> Result<ManifestId> {
        Ok(self.store.put_manifest(&machine.snapshot).context("store the manifest")?)
    }

    async fn prepare_join(&self, _: &FakeMachine, _: &Addition) -> Result<Option<ManifestId>> {
        unsupported()
    }

    async fn join(&self, _: &mut FakeMachine, _: &Addition) -> Result<()> {
        unsupported()
    }

    async fn set_up(&self, _: &mut FakeMachine) -> Result<()> {
        unsupported()
    }

    async fn keep(&self, _: &mut FakeMachine) -> bool {
        false
    }

    async fn resume_kept(&self, _: &mut FakeMachine, _: &Sandbox, _: &Source) -> Result<()> {
        unsupported()
    }

    async fn adopt(&self, _: &Sandbox) -> Result<Adoption<FakeMachine>> {
        Ok(Adoption::Missing)
    }

    fn has_vm(&self, _: &SandboxId) -> bool {
        false
    }

    async fn remove(&self, _: &SandboxId) {}

    async fn wait_for_room(&self, _: bool) {}

    fn check_platform(&self, _: &Memory) -> Result<()> {
        Ok(())
    }

    fn check_not_draining(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl MachineHandle for FakeMachine {
    type Link = NoLink;

    fn link(&self) -> &NoLink {
        &NoLink
    }

    fn has_exited(&self) -> bool {
        false
    }

    async fn exited(&self) -> Exit {
        pending().await
    }

    async fn eviction_requested(&self) -> bool {
        pending().await
    }

    async fn fault(&self) -> Option<String> {
        None
    }

    /// Any measurement makes the sandbox store its usage as often as a real one does.
    fn measure(&self) -> Option<JoinHandle<Measurement>> {
        Some(tokio::spawn(async { Measurement { sample: None, refusals: Vec::new() } }))
    }

    async fn resume(&mut self) -> anyhow::Result<()> {
        Ok(())
    }

    async fn throttle(&mut self, _: &(dyn Display + Sync)) {}

    async fn set_balloon(&mut self, _: u32) -> anyhow::Result<()> {
        Ok(())
    }

    async fn stop(self) {}

    fn leave(self) {}
}

#[async_trait]
impl LinkHandle for NoLink {
    fn agent(&self) -> Option<&Agent> {
        None
    }

    async fn enforce(&self, _: &Egress) -> anyhow::Result<()> {
        Ok(())
    }

    async fn resolved(&self) -> Resolved {
        Resolved::default()
    }

    async fn name_resolved(&self) {
        pending().await
    }

    fn prolong_connections(&self) {}
}
