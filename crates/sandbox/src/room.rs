//! How much memory is left for VMs, by what they really use and not by what they were promised.

use std::collections::HashMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_cluster::{COST_OF_A_START, Load};
use aenv_host::{HostMemory, Usage};
use aenv_sync::lock;
use aenv_types::Id;

use crate::agent::Calls;
use crate::eviction::Eviction;
use crate::locks::{Locks, Subject};
use crate::machine::Machine;
use crate::{Error, Node, Result};

const BETWEEN_TRIES: Duration = Duration::from_millis(100);
/// A process that has been replaced no longer measures by the clock, and may still have starts to finish.
const MAX_MEASURE_AGE: Duration = Duration::from_secs(1);

pub struct MemoryUse {
    pub vms: usize,
    pub promised: u64,
    /// Without the pages that VMs share.
    pub private: u64,
    /// Of this server and the volume server.
    pub servers: u64,
    /// Until the host is short.
    pub left: u64,
}

pub(crate) struct Room {
    limit: Option<u64>,
    locks: Arc<Locks>,
    tenants: Mutex<HashMap<Id, Tenant>>,
    state: Mutex<State>,
}

#[derive(Clone)]
pub(crate) struct Tenant {
    pub(crate) id: Id,
    pub(crate) calls: Calls,
    pub(crate) eviction: Eviction,
    process: PathBuf,
    promised: u64,
}

impl Tenant {
    /// Of one that has just ended, nothing.
    pub(crate) fn usage(&self) -> Usage {
        Usage::of(&self.process).unwrap_or_default()
    }
}

#[derive(Default)]
struct State {
    /// At the last measure, less the starts that have ended since.
    available: u64,
    /// What must stay available, for the host and for guests that grow between two measures.
    reserve: u64,
    measured_at: Option<Instant>,
    starting: u64,
    /// Starts that have not been admitted yet.
    queued: u64,
    last_refusal: Option<Instant>,
    /// Since when no start has been admitted, though some have asked.
    refusing_since: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Pressure {
    None,
    /// Less than twice the reserve is available.
    Tight,
    /// A start is waiting.
    Crowded,
    /// The reserve is being used.
    Short,
}

/// Holds room for one start.
pub(crate) struct Admission(Arc<Room>);

/// A start that waits. Other nodes are told of it, so that they send no more than will fit.
pub(crate) struct Queued<'a>(&'a Arc<Room>);

impl Queued<'_> {
    /// Gives up once nothing at all has been admitted for `timeout` since `began`.
    pub(crate) async fn admit(self, began: Instant, timeout: Duration) -> Result<Admission> {
        let mut announcement = None;
        loop {
            self.0.refresh();
            {
                let mut state = lock(&self.0.state);
                if state.has_room() {
                    state.starting += 1;
                    state.refusing_since = None;
                    return Ok(Admission(self.0.clone()));
                }
                if began.max(state.refusing_since.unwrap_or_else(Instant::now)).elapsed() >= timeout {
                    return Err(Error::Full);
                }
                state.refuse();
            }
            announcement = announcement.or_else(|| self.0.locks.try_lock(Subject::Memory).ok());
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }
}

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        lock(&self.0.state).queued -= 1;
    }
}

impl Drop for Admission {
    fn drop(&mut self) {
        let mut state = lock(&self.0.state);
        state.starting -= 1;
        state.available = state.available.saturating_sub(COST_OF_A_START);
    }
}

impl Room {
    pub(crate) fn new(limit: Option<u64>, locks: Arc<Locks>) -> io::Result<Self> {
        let room = Self { limit, locks, tenants: Mutex::default(), state: Mutex::default() };
        room.measure().map(|_| room)
    }

    pub(crate) fn enter(&self, machine: &Machine) {
        let (id, calls, process) = (machine.id.clone(), machine.agent().calls(), machine.vm.process());
        let promised = machine.origin.shape.memory_bytes();
        let eviction = machine.eviction.clone();
        lock(&self.tenants).insert(id.clone(), Tenant { id, calls, eviction, process, promised });
    }

    /// For a VM that is large already. The next admission then measures afresh.
    pub(crate) fn adopt(&self, machine: &Machine) {
        self.enter(machine);
        lock(&self.state).measured_at = None;
    }

    pub(crate) fn leave(&self, id: &Id) {
        lock(&self.tenants).remove(id);
    }

    pub(crate) fn calls_to(&self, id: &Id) -> Option<Calls> {
        Some(lock(&self.tenants).get(id)?.calls.clone())
    }

    pub(crate) fn tenants(&self) -> Vec<Tenant> {
        lock(&self.tenants).values().cloned().collect()
    }

    pub(crate) fn enqueue(self: &Arc<Self>) -> Queued<'_> {
        lock(&self.state).queued += 1;
        Queued(self)
    }

    /// For a VM that was evicted. If it `is_urgent`, idle ones make way for it. If not, it makes way for starts.
    pub(crate) async fn wait_for_room(&self, is_urgent: bool) {
        let _announcement = is_urgent.then(|| self.locks.try_lock(Subject::Memory));
        loop {
            tokio::time::sleep(BETWEEN_TRIES).await;
            self.refresh();
            let mut state = lock(&self.state);
            if state.has_room() && (is_urgent || state.queued == 0) {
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
        if lock(&self.state).measured_at.is_none_or(|when| when.elapsed() > MAX_MEASURE_AGE) {
            let _ = self.measure();
        }
    }

    pub(crate) fn is_tight(&self) -> bool {
        lock(&self.state).pressure() != Pressure::None
    }

    pub(crate) fn measure(&self) -> io::Result<Pressure> {
        let with_reserve = |HostMemory { total, available }| (available, (total / 20).max(COST_OF_A_START));
        let private = || self.tenants().iter().map(|tenant| tenant.usage().private_bytes).sum();
        let own = self.limit.map(|total| HostMemory { total, available: total.saturating_sub(private()) });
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
}

impl State {
    fn free(&self) -> u64 {
        self.available.saturating_sub(self.reserve + self.starting * COST_OF_A_START)
    }

    fn has_room(&self) -> bool {
        self.free() >= COST_OF_A_START
    }

    fn unclaimed(&self) -> u64 {
        self.free().saturating_sub(self.queued * COST_OF_A_START)
    }

    fn refuse(&mut self) {
        let now = Instant::now();
        if !self.is_awaited() || self.refusing_since.is_none() {
            self.refusing_since = Some(now);
        }
        self.last_refusal = Some(now);
    }

    fn is_awaited(&self) -> bool {
        self.last_refusal.is_some_and(|when| when.elapsed() < 10 * BETWEEN_TRIES)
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

impl Node {
    /// What it tells the other nodes.
    pub fn load(&self) -> Load {
        let (vms, layers) = (lock(&self.room.tenants).len(), lock(&self.recent_layers).sketch());
        Load {
            vms,
            free_bytes: lock(&self.room.state).unclaimed(),
            layers,
            is_draining: self.is_draining.load(Relaxed),
        }
    }

    /// How many sandboxes it would start now without any wait.
    pub fn places(&self) -> u64 {
        if self.is_draining.load(Relaxed) { 0 } else { lock(&self.room.state).unclaimed() / COST_OF_A_START }
    }

    /// While it drains, it wakes only what it has already.
    pub fn set_draining(&self, is_draining: bool) {
        self.is_draining.store(is_draining, Relaxed);
    }

    pub fn is_draining(&self) -> bool {
        self.is_draining.load(Relaxed)
    }

    pub(crate) fn refuse_if_draining(&self) -> Result<()> {
        if self.is_draining.load(Relaxed) { Err(Error::Draining) } else { Ok(()) }
    }

    pub fn memory_use(&self) -> MemoryUse {
        let tenants = self.room.tenants();
        let private = tenants.iter().map(|tenant| tenant.usage().private_bytes).sum();
        let servers = [Some("/proc/self".into()), self.volumes.process()];
        let servers =
            servers.iter().flatten().flat_map(|own| Usage::of(own)).map(|own| own.private_bytes).sum();
        let (promised, state) = (tenants.iter().map(|tenant| tenant.promised).sum(), lock(&self.room.state));
        MemoryUse {
            vms: tenants.len(),
            promised,
            private,
            servers,
            left: state.available.saturating_sub(state.reserve),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn starts_count_from_their_admission_until_the_next_measure() {
        let room = Arc::new(Room::new(Some(3 * COST_OF_A_START), Locks::temporary()).unwrap());
        let admit = || room.enqueue().admit(Instant::now(), Duration::ZERO);
        let both = (admit().await.unwrap(), admit().await.unwrap());
        room.measure().unwrap();
        assert!(matches!(admit().await, Err(Error::Full)));
        drop(both);
        assert!(matches!(admit().await, Err(Error::Full)));
        assert_eq!(room.measure().unwrap(), Pressure::None);
        assert!(admit().await.is_ok());
    }
}
