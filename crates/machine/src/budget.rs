//! How much memory is left for VMs. It goes by what they really use, and not by what they were promised.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_host::{HostMemory, Usage};
use aenv_sync::lock;
use aenv_types::{START_BYTES, SandboxId, VmId};
use tokio::sync::watch;
use tokio_util::task::TaskTracker;
use tokio_util::task::task_tracker::TaskTrackerToken;

use crate::agent::Calls;
use crate::error::{Error, Result};
use crate::locks::{Locks, Subject};

const RETRY_INTERVAL: Duration = Duration::from_millis(100);
/// A process that has been replaced no longer measures regularly, and may still have starts to finish.
const MAX_MEASUREMENT_AGE: Duration = Duration::from_secs(1);

pub struct MemoryBudget {
    limit: Option<u64>,
    locks: Arc<Locks>,
    vms: Mutex<HashMap<VmId, VmUsage>>,
    /// The VMMs that ran before this process did, by their directories in `/proc`. They count before they are adopted.
    inherited: Mutex<HashMap<VmId, PathBuf>>,
    /// It has a token for each start that has no reservation yet.
    queued: TaskTracker,
    state: Mutex<State>,
}

/// What the budget knows of one VM.
#[derive(Clone)]
pub struct VmUsage {
    pub sandbox: Option<SandboxId>,
    pub calls: Calls,
    pub(crate) eviction: Eviction,
    pub(crate) process: PathBuf,
    pub(crate) promised: u64,
    /// Its sandbox is paused.
    pub(crate) is_kept: bool,
}

impl VmUsage {
    /// A VM that has just ended uses nothing.
    pub fn measure(&self) -> Usage {
        Usage::of(&self.process).unwrap_or_default()
    }
}

/// How the task that owns a VM is asked to evict it.
#[derive(Clone, Default)]
pub(crate) struct Eviction(watch::Sender<EvictionStatus>);

#[derive(Clone, Copy, Default)]
pub(crate) enum EvictionStatus {
    /// The VM is starting, or will soon end anyway.
    #[default]
    Exempt,
    Allowed,
    Requested {
        at: Instant,
        is_busy: bool,
    },
}

impl Eviction {
    pub(crate) fn status(&self) -> EvictionStatus {
        *self.0.borrow()
    }

    /// This also forgets any request.
    pub(crate) fn allow(&self) {
        self.0.send_replace(EvictionStatus::Allowed);
    }

    pub(crate) fn request(&self, is_busy: bool) {
        self.0.send_replace(EvictionStatus::Requested { at: Instant::now(), is_busy });
    }

    /// Waits for a request, and says whether the VM was seen to have work.
    pub(crate) async fn requested(&self) -> bool {
        let mut status = self.0.subscribe();
        let request = status.wait_for(|status| matches!(status, EvictionStatus::Requested { .. })).await;
        matches!(request.as_deref(), Ok(EvictionStatus::Requested { is_busy: true, .. }))
    }
}

#[derive(Default)]
struct State {
    /// What was available at the last measurement, less the starts that have ended since.
    available: u64,
    /// What must stay available, for the host and for guests that grow between two measurements.
    reserve: u64,
    measured_at: Option<Instant>,
    starting: u64,
    last_refusal: Option<Instant>,
    /// Since when no start has got a reservation, though some have asked.
    refusing_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pressure {
    None,
    /// Less than twice the reserve is available.
    Tight,
    /// A start is waiting.
    Crowded,
    /// The reserve is being used.
    Short,
}

/// Holds memory for one start.
pub(crate) struct Reservation(Arc<MemoryBudget>);

/// Keeps a VM in the budget until it is dropped.
pub(crate) struct Registration(Arc<MemoryBudget>, VmId);

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.starting -= 1;
        state.available = state.available.saturating_sub(START_BYTES);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        lock(&self.0.vms).remove(&self.1);
    }
}

impl MemoryBudget {
    pub(crate) fn new(
        limit: Option<u64>,
        locks: Arc<Locks>,
        inherited: HashMap<VmId, PathBuf>,
    ) -> io::Result<Arc<Self>> {
        let budget = Self {
            limit,
            locks,
            vms: Mutex::default(),
            inherited: inherited.into(),
            queued: TaskTracker::new(),
            state: Mutex::default(),
        };
        budget.measure().map(|_| Arc::new(budget))
    }

    pub(crate) fn register(self: &Arc<Self>, vm: &VmId, usage: VmUsage) -> Registration {
        lock(&self.vms).insert(vm.clone(), usage);
        lock(&self.inherited).remove(vm);
        Registration(self.clone(), vm.clone())
    }

    /// Makes the next reservation measure first. This is for an adopted VM, which may be large already.
    pub(crate) fn expire_measurement(&self) {
        lock(&self.state).measured_at = None;
    }

    pub fn vms(&self) -> Vec<VmUsage> {
        lock(&self.vms).values().cloned().collect()
    }

    /// What is free once the starts that wait have had their share.
    pub(crate) fn unclaimed_bytes(&self) -> u64 {
        lock(&self.state).free().saturating_sub(self.queued.len() as u64 * START_BYTES)
    }

    /// Counts a start as waiting until the token is dropped. Other nodes are told, so that they send no more than will fit.
    pub(crate) fn enqueue(&self) -> TaskTrackerToken {
        self.queued.token()
    }

    /// Gives up once no start at all has got a reservation for `timeout` since `began`.
    pub(crate) async fn reserve(self: &Arc<Self>, began: Instant, timeout: Duration) -> Result<Reservation> {
        let mut announcement = None;
        loop {
            self.refresh();
            {
                let mut state = lock(&self.state);
                if state.has_room() {
                    state.starting += 1;
                    state.refusing_since = None;
                    return Ok(Reservation(self.clone()));
                }
                if began.max(state.refusing_since.unwrap_or_else(Instant::now)).elapsed() >= timeout {
                    return Err(Error::Full);
                }
                state.refuse();
            }
            announcement = announcement.or_else(|| self.locks.try_lock(Subject::Memory).ok());
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
    }

    /// Waits until an evicted VM fits again. If it `is_urgent`, idle VMs make way for it. If not, it lets starts go first.
    pub async fn wait_for_room(&self, is_urgent: bool) {
        let _announcement = is_urgent.then(|| self.locks.try_lock(Subject::Memory));
        loop {
            tokio::time::sleep(RETRY_INTERVAL).await;
            self.refresh();
            let mut state = lock(&self.state);
            if state.has_room() && (is_urgent || self.queued.is_empty()) {
                return;
            }
            if is_urgent {
                state.refuse();
            }
        }
    }

    /// What is available, and how much of that is the reserve.
    pub(crate) fn levels(&self) -> (u64, u64) {
        let state = lock(&self.state);
        (state.available, state.reserve)
    }

    fn refresh(&self) {
        if lock(&self.state).measured_at.is_none_or(|when| when.elapsed() > MAX_MEASUREMENT_AGE) {
            let _ = self.measure();
        }
    }

    pub(crate) fn is_tight(&self) -> bool {
        lock(&self.state).pressure() != Pressure::None
    }

    pub fn measure(&self) -> io::Result<Pressure> {
        let with_reserve = |HostMemory { total, available }| (available, (total / 20).max(START_BYTES));
        let own = self
            .limit
            .map(|total| HostMemory { total, available: total.saturating_sub(self.private_bytes()) });
        let bounds = HostMemory::read()?.into_iter().chain(own).map(with_reserve);
        let nearest = bounds.min_by_key(|(available, reserve)| i128::from(*available) - i128::from(*reserve));
        let mut state = lock(&self.state);
        (state.available, state.reserve) = nearest.unwrap_or_default();
        state.measured_at = Some(Instant::now());
        if !state.has_room() && self.locks.is_held_elsewhere(Subject::Memory) {
            state.last_refusal = Some(Instant::now());
        }
        Ok(state.pressure())
    }

    fn private_bytes(&self) -> u64 {
        let mut bytes = self.vms().iter().map(|vm| vm.measure().private_bytes).sum();
        lock(&self.inherited)
            .retain(|_, process| Usage::of(process).map(|it| bytes += it.private_bytes).is_ok());
        bytes
    }
}

impl State {
    fn free(&self) -> u64 {
        self.available.saturating_sub(self.reserve + self.starting * START_BYTES)
    }

    fn has_room(&self) -> bool {
        self.free() >= START_BYTES
    }

    fn refuse(&mut self) {
        let now = Instant::now();
        if !self.is_awaited() || self.refusing_since.is_none() {
            self.refusing_since = Some(now);
        }
        self.last_refusal = Some(now);
    }

    fn is_awaited(&self) -> bool {
        self.last_refusal.is_some_and(|when| when.elapsed() < 10 * RETRY_INTERVAL)
    }

    fn pressure(&self) -> Pressure {
        if self.available < self.reserve {
            Pressure::Short
        } else if self.is_awaited() && self.starting == 0 && !self.has_room() {
            Pressure::Crowded
        } else if self.available < 2 * self.reserve {
            Pressure::Tight
        } else {
            Pressure::None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn starts_count_from_their_admission_until_the_next_measure() {
        let budget = MemoryBudget::new(Some(3 * START_BYTES), Locks::temporary(), HashMap::new()).unwrap();
        let admit = || budget.reserve(Instant::now(), Duration::ZERO);
        let both = (admit().await.unwrap(), admit().await.unwrap());
        budget.measure().unwrap();
        assert!(matches!(admit().await, Err(Error::Full)));
        drop(both);
        assert!(matches!(admit().await, Err(Error::Full)));
        assert_eq!(budget.measure().unwrap(), Pressure::None);
        assert!(admit().await.is_ok());
    }

    #[test]
    fn a_vm_counts_before_it_is_adopted() {
        let left =
            |inherited| MemoryBudget::new(Some(1 << 30), Locks::temporary(), inherited).unwrap().levels().0;
        assert!(left([(VmId::random(), "/proc/self".into())].into()) < left(HashMap::new()));
    }
}
