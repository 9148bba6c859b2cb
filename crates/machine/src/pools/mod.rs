//! Work that is done before a start needs it. These are only caches, and a node that has been idle for an hour has none.
//!
//! A **pooled VMM** has been started and connected, and has no guest. A **pooled VM** has been restored from
//! [template memory](template_memory), woken and paused again. Nothing of a user's has run in either.

pub(crate) mod template_memory;

use std::collections::VecDeque;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_sync::lock;
use aenv_types::{ManifestId, SandboxId, Snapshot};
use aenv_vmm::Size;
use tokio::sync::{MutexGuard, Notify};

use self::template_memory::TemplateMemory;
use crate::launcher::EmptyVmm;
use crate::machine::{Machine, MachineHandle};

/// A pooled VM makes way for another only at this age, so that many templates that take turns waste few restores.
const MIN_VM_AGE: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Pools {
    /// The most of each kind.
    capacity: usize,
    pub(crate) template_memory: TemplateMemory,
    state: Mutex<State>,
    demand: Notify,
    refilling: tokio::sync::Mutex<()>,
}

/// Each queue has its oldest first.
#[derive(Default)]
struct State {
    vmms: VecDeque<(Size, EmptyVmm)>,
    /// The size of the latest start.
    wanted_size: Option<Size>,
    start_time: Duration,
    vms: VecDeque<PooledVm>,
    /// Each start asks for one VM. The first request stays here until its VM is ready.
    due_vms: VecDeque<(ManifestId, Snapshot)>,
}

struct PooledVm {
    manifest: ManifestId,
    since: Instant,
    machine: Machine,
}

pub struct PoolCount {
    pub vmms: usize,
    pub vms: usize,
    pub due_vms: usize,
    pub capacity: usize,
}

impl Pools {
    pub(crate) fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn count(&self) -> PoolCount {
        let State { vmms, vms, due_vms, .. } = &*lock(&self.state);
        PoolCount { vmms: vmms.len(), vms: vms.len(), due_vms: due_vms.len(), capacity: self.capacity }
    }

    pub(crate) async fn take_vmm(&self, size: Size, sandbox: Option<&SandboxId>) -> Option<EmptyVmm> {
        loop {
            let (_, mut vmm) = take_first(&mut lock(&self.state).vmms, |(own, _)| *own == size)?;
            if vmm.claim(sandbox).await {
                return Some(vmm);
            }
            vmm.stop().await;
        }
    }

    pub(crate) async fn take_vm(&self, manifest: &ManifestId) -> Option<Machine> {
        loop {
            let pooled = take_first(&mut lock(&self.state).vms, |own| own.manifest == *manifest)?;
            if !pooled.machine.vm.is_exiting() {
                return Some(pooled.machine);
            }
            pooled.machine.stop().await;
        }
    }

    pub(crate) fn want_vmm(&self, size: Size, start_time: Duration) {
        let state = &mut *lock(&self.state);
        state.wanted_size = Some(size);
        state.start_time = start_time;
        self.demand.notify_one();
    }

    /// Asks for one more VM of this template memory, unless the pool would have no place for it.
    pub(crate) fn want_vm(&self, manifest: ManifestId, mounted: Snapshot) {
        let State { vms, due_vms, .. } = &mut *lock(&self.state);
        if vms.iter().filter(|own| own.since.elapsed() < MIN_VM_AGE).count() + due_vms.len() < self.capacity {
            due_vms.push_back((manifest, mounted));
        }
    }

    /// Returns after a start, with the time that it took.
    pub(crate) async fn demand(&self) -> Duration {
        self.demand.notified().await;
        lock(&self.state).start_time
    }

    /// [`Self::empty`] waits while this is held.
    pub(crate) async fn begin_refill(&self) -> MutexGuard<'_, ()> {
        self.refilling.lock().await
    }

    /// The size of the next VMM to start. VMMs of other sizes stay, except for one if the wanted size has none.
    pub(crate) fn due_vmm(&self) -> Option<Size> {
        let State { vmms, wanted_size, .. } = &*lock(&self.state);
        let has_none = self.capacity > 0 && vmms.iter().all(|(size, _)| Some(*size) != *wanted_size);
        wanted_size.filter(|_| vmms.len() < self.capacity || has_none)
    }

    pub(crate) fn add_vmm(&self, size: Size, vmm: EmptyVmm) {
        lock(&self.state).vmms.push_back((size, vmm));
    }

    pub(crate) fn due_vm(&self) -> Option<(ManifestId, Snapshot)> {
        lock(&self.state).due_vms.front().cloned()
    }

    /// Answers the request that [`Self::due_vm`] has shown. With no machine, the request has failed.
    pub(crate) fn add_vm(&self, manifest: ManifestId, machine: Option<Machine>) {
        let mut state = lock(&self.state);
        state.vms.extend(machine.map(|machine| PooledVm { manifest, since: Instant::now(), machine }));
        state.due_vms.pop_front();
    }

    /// Stops what is past the capacity, and the VMs whose template memory has expired.
    pub(crate) async fn trim(&self) {
        self.trim_to(self.capacity).await;
    }

    /// Stops all pooled VMMs and VMs. There are none again until after the next start.
    pub async fn empty(&self) {
        self.empty_now().await;
        let _no_refill = self.begin_refill().await;
        self.empty_now().await;
    }

    /// Unlike [`Self::empty`], this does not wait for a refill, which may itself be waiting for the store.
    pub async fn empty_now(&self) {
        lock(&self.state).wanted_size = None;
        lock(&self.state).due_vms.clear();
        self.trim_to(0).await;
    }

    async fn trim_to(&self, count: usize) {
        let surplus_vmm =
            || Some(lock(&self.state)).filter(|state| state.vmms.len() > count)?.vmms.pop_front();
        while let Some((_, vmm)) = surplus_vmm() {
            vmm.stop().await;
        }
        let surplus_vm = || {
            let vms = &mut lock(&self.state).vms;
            let is_surplus = vms.len() > count;
            vms.pop_front_if(|own| is_surplus || own.since.elapsed() > template_memory::LIFETIME)
        };
        while let Some(pooled) = surplus_vm() {
            pooled.machine.stop().await;
        }
    }
}

fn take_first<T>(queue: &mut VecDeque<T>, matches: impl Fn(&T) -> bool) -> Option<T> {
    queue.remove(queue.iter().position(matches)?)
}
