//! One sandbox's VM and row, in memory. A guest's whole state is one number, its work.

use std::collections::HashMap;
use std::future::pending;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aenv_machine::{Adoption, Agent, LinkHandle, MachineHandle, PhaseTimer, Source};
use aenv_sync::lock;
use aenv_types::{
    Egress, Id, Keep, ManifestId, Memory, NodeId, Platform, Reason, Resolved, Sandbox, SandboxId, Snapshot,
    State, TemplateId, Termination,
};
use aenv_vmm::Exit;
use anyhow::anyhow;
use async_trait::async_trait;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::command::Reservation;
use crate::error::{Error, Result};
use crate::machines::MachineProvider;
use crate::records::{RecordStore, RootChange};
use crate::unrecorded::Note;

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Fail,
    FailAfterCommit,
    Stall(Duration),
}

#[derive(Clone)]
pub(super) struct World {
    node: NodeId,
    state: Arc<Mutex<WorldState>>,
}

#[derive(Default)]
pub(super) struct WorldState {
    random: fastrand::Rng,
    pub(super) fault_rate: f64,
    injected: HashMap<&'static str, Fault>,
    pub(super) row: Option<Sandbox>,
    pub(super) termination: Option<Reason>,
    pub(super) note: Option<Note>,
    /// The work in each manifest.
    pub(super) captures: HashMap<ManifestId, u64>,
    vm: Option<Guest>,
}

#[derive(Default)]
struct Guest {
    work: u64,
    is_paused: bool,
    /// Also tells this VM from the sandbox's others.
    eviction: Arc<Notify>,
}

pub(super) struct FakeMachine {
    world: World,
    eviction: Arc<Notify>,
}

fn memory() -> Memory {
    let platform = Platform { vmm: "fake".into(), cpu: "fake".into(), features: Default::default() };
    let (layers, state) = (Vec::new(), Id::random());
    Memory {
        layers,
        state,
        platform,
        modules: None,
        modules_at: None,
        is_synced: false,
        disk_before_start: None,
        disk_rate: None,
    }
}

impl World {
    pub(super) fn new(seed: u64) -> Self {
        let state = WorldState { random: fastrand::Rng::with_seed(seed), ..WorldState::default() };
        Self { node: NodeId::random(), state: Arc::new(state.into()) }
    }

    pub(super) fn state(&self) -> MutexGuard<'_, WorldState> {
        lock(&self.state)
    }

    /// The next call of this name meets the fault.
    pub(super) fn inject(&self, call: &'static str, fault: Fault) {
        self.state().injected.insert(call, fault);
    }

    pub(super) fn has_vm(&self) -> bool {
        self.state().vm.is_some()
    }

    /// Gives a running guest new work, and returns what it had.
    pub(super) fn work(&self, work: u64) -> Option<u64> {
        let mut state = self.state();
        Some(std::mem::replace(&mut state.vm.as_mut().filter(|vm| !vm.is_paused)?.work, work))
    }

    pub(super) fn request_eviction(&self) {
        self.state().vm.iter().for_each(|vm| vm.eviction.notify_one());
    }

    /// Every call takes time, so that a crash or a kill can meet it before or after its effect.
    async fn call<T>(&self, name: &str, effect: impl FnOnce(&mut WorldState) -> Result<T>) -> Result<T> {
        let fault = {
            let WorldState { random, fault_rate, injected, .. } = &mut *self.state();
            let faults =
                [Fault::Fail, Fault::FailAfterCommit, Fault::Stall(Duration::from_secs(random.u64(..30)))];
            injected.remove(name).or(random.choice(faults).filter(|_| random.f64() < *fault_rate))
        };
        let failure = || Err(anyhow!("{name} has failed").into());
        match fault {
            Some(Fault::Fail) => return failure(),
            Some(Fault::Stall(time)) => sleep(time).await,
            _ => sleep(Duration::from_millis(150)).await,
        }
        let outcome = effect(&mut self.state());
        sleep(Duration::from_millis(150)).await;
        if let Some(Fault::FailAfterCommit) = fault { failure() } else { outcome }
    }

    fn own_row<'a>(&self, state: &'a mut WorldState, id: &SandboxId) -> Result<&'a mut Sandbox> {
        let row = state.row.as_mut().filter(|row| row.node.as_ref() == Some(&self.node));
        row.ok_or_else(|| Error::Elsewhere(id.clone()))
    }
}

#[async_trait]
impl RecordStore for World {
    fn node(&self) -> &NodeId {
        &self.node
    }

    async fn get(&self, _: &SandboxId) -> Result<Option<Sandbox>> {
        self.call("get", |state| Ok(state.row.clone())).await
    }

    async fn claim(&self, id: &SandboxId) -> Result<Sandbox> {
        self.call("claim", |state| {
            state.row.iter_mut().for_each(|row| _ = row.node.get_or_insert(self.node.clone()));
            self.own_row(state, id).cloned()
        })
        .await
    }

    async fn claim_if_unowned(&self, _: &SandboxId) -> Result<Option<Sandbox>> {
        self.call("claim", |state| {
            let row = state.row.as_mut().filter(|row| row.node.is_none());
            Ok(row.map(|row| {
                row.node = Some(self.node.clone());
                row.clone()
            }))
        })
        .await
    }

    async fn undo_create(&self, _: &SandboxId) -> Result<()> {
        Ok(())
    }

    async fn write(
        &self,
        sandbox: &Sandbox,
        root: RootChange,
        _: Option<aenv_catalog::LifecycleKind>,
    ) -> Result<()> {
        self.call("write", |state| {
            if root != RootChange::New {
                self.own_row(state, &sandbox.id)?;
            }
            state.row = Some(sandbox.clone());
            Ok(())
        })
        .await
    }

    async fn release(&self, id: &SandboxId, target: Option<&NodeId>) -> Result<()> {
        self.call("release", |state| {
            let row = self.own_row(state, id)?;
            assert!(!matches!(row.state, State::Running { .. }), "a sandbox that runs is never released");
            row.node = target.cloned();
            Ok(())
        })
        .await
    }

    async fn terminate(&self, sandbox: &Sandbox, termination: Termination) -> Result<()> {
        self.call("terminate", |state| {
            self.own_row(state, &sandbox.id)?;
            (state.row, state.termination) = (None, Some(termination.reason));
            Ok(())
        })
        .await
    }

    async fn missing(&self, id: &SandboxId) -> Error {
        self.state()
            .termination
            .map_or(Error::NotFound(id.to_string()), |reason| Error::Ended(id.clone(), reason))
    }

    fn note(&self, _: &SandboxId) -> Option<Note> {
        self.state().note.clone()
    }

    fn set_note(&self, _: &SandboxId, note: Option<Note>) -> io::Result<()> {
        self.state().note = note;
        Ok(())
    }

    async fn reserve_resume(&self, _: &Sandbox) -> Result<Reservation> {
        self.call("reserve", |_| Ok(Box::new(()) as Reservation)).await
    }

    async fn last_snapshot(&self, sandbox: &Sandbox, _: bool) -> Result<TemplateId> {
        Ok(sandbox.settings.template.clone())
    }

    async fn manifest(&self, _: &ManifestId) -> Result<Snapshot> {
        self.call("manifest", |_| Ok(Snapshot { memory: Some(memory()), ..Snapshot::default() })).await
    }

    fn is_durable(&self, _: &ManifestId) -> bool {
        true
    }

    fn recorder(&self) -> Option<&Arc<crate::recorder::Recorder>> {
        None
    }

    fn upload_error(&self) -> Option<String> {
        None
    }

    async fn flush(&self, _: &SandboxId, _: Duration) -> io::Result<()> {
        self.call("flush", |_| Ok(())).await.map_err(io::Error::other)
    }
}

#[async_trait]
impl MachineProvider for World {
    type Link = Self;
    type Machine = FakeMachine;

    async fn acquire(
        &self,
        sandbox: &Sandbox,
        _: Source,
        _: Option<&Self>,
        _: &mut PhaseTimer,
    ) -> Result<(FakeMachine, Option<ManifestId>)> {
        let acquired = self.call("acquire", |state| {
            let work = state.captures.get(&sandbox.snapshot).copied().unwrap_or_default();
            Ok(state.vm.insert(Guest { work, ..Guest::default() }).eviction.clone())
        });
        // A start that fails leaves nothing behind.
        let eviction = acquired.await.inspect_err(|_| self.state().vm = None)?;
        Ok((FakeMachine { world: self.clone(), eviction }, None))
    }

    async fn capture(&self, _: &mut FakeMachine, _: Keep, _: &mut PhaseTimer) -> Result<ManifestId> {
        self.call("capture", |state| {
            let (vm, manifest) = (state.vm.as_mut().expect("a machine has a VM"), ManifestId::random());
            vm.is_paused = true;
            state.captures.insert(manifest.clone(), vm.work);
            Ok(manifest)
        })
        .await
    }

    async fn prepare_join(&self, _: &FakeMachine, _: &aenv_machine::Addition) -> Result<Option<ManifestId>> {
        self.call("prepare_join", |_| Ok(None)).await
    }

    async fn join(&self, _: &mut FakeMachine, _: &aenv_machine::Addition) -> Result<()> {
        self.call("join", |_| Ok(())).await
    }

    async fn set_up(&self, _: &mut FakeMachine) -> Result<()> {
        Ok(())
    }

    async fn keep(&self, _: &mut FakeMachine) -> bool {
        self.call("keep", |_| Ok(())).await.is_ok()
    }

    async fn resume_kept(&self, machine: &mut FakeMachine, _: &Sandbox, _: &Source) -> Result<()> {
        Ok(machine.resume().await?)
    }

    async fn adopt(&self, _: &Sandbox) -> Result<Adoption<FakeMachine>> {
        let machine = |vm: &Guest| FakeMachine { world: self.clone(), eviction: vm.eviction.clone() };
        self.call("adopt", |state| {
            Ok(state.vm.as_ref().map(machine).map_or(Adoption::Missing, Adoption::Done))
        })
        .await
    }

    fn has_vm(&self, _: &SandboxId) -> bool {
        self.has_vm()
    }

    async fn remove(&self, _: &SandboxId) {
        self.state().vm = None;
    }

    async fn wait_for_room(&self, _: bool) {
        sleep(Duration::from_secs(2)).await;
    }

    fn check_platform(&self, _: &Memory) -> Result<()> {
        Ok(())
    }

    fn check_not_draining(&self) -> Result<()> {
        Ok(())
    }
}

#[async_trait]
impl MachineHandle for FakeMachine {
    type Link = World;

    fn link(&self) -> &World {
        &self.world
    }

    fn has_exited(&self) -> bool {
        false
    }

    async fn exited(&self) -> Exit {
        pending().await
    }

    async fn eviction_requested(&self) -> bool {
        self.eviction.notified().await;
        true
    }

    fn measure(&self) -> Option<tokio::task::JoinHandle<aenv_machine::Measurement>> {
        None
    }

    async fn fault(&self) -> Option<String> {
        None
    }

    async fn resume(&mut self) -> anyhow::Result<()> {
        let resume = |state: &mut WorldState| {
            state.vm.as_mut().expect("a machine has a VM").is_paused = false;
            Ok(())
        };
        Ok(self.world.call("resume", resume).await?)
    }

    async fn throttle(&mut self, _: &(dyn std::fmt::Display + Sync)) {}

    async fn set_balloon(&mut self, _: u32) -> anyhow::Result<()> {
        Ok(())
    }

    async fn stop(self) {
        sleep(Duration::from_millis(300)).await;
        self.world.state().vm.take_if(|vm| Arc::ptr_eq(&vm.eviction, &self.eviction));
    }

    fn leave(self) {}
}

#[async_trait]
impl LinkHandle for World {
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
