//! Taking memory back from VMs, by capturing and stopping them. Idle ones go first, and then whichever grows.
//!
//! A VM that has work keeps its [link](crate::link), and is restored as soon as there is room. Its memory is then a
//! file's pages, which the host can drop. So its calls are delayed, and none breaks.

use std::cmp::Reverse;
use std::time::Duration;

use aenv_types::START_BYTES;
use tokio::time::sleep;

use crate::budget::{EvictionStatus, MemoryBudget, Pressure, VmUsage};

/// How long a sandbox must have had no call before it makes way for a new one.
pub const MIN_QUIET: Duration = Duration::from_secs(5);
const SAMPLE: Duration = Duration::from_millis(100);
/// A VM counts as growing if it gains this much within one sample.
const MIN_GROWTH: u64 = 1 << 20;
/// After these times, an eviction is taken to be stuck, and its memory is looked for elsewhere.
const IDLE_TIMEOUT: Duration = Duration::from_secs(10);
const BUSY_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Clone, Copy)]
struct Candidate {
    bytes: u64,
    /// `None` while a call is under way.
    quiet_for: Option<Duration>,
    computes: bool,
    grows: bool,
}

impl Candidate {
    fn is_busy(&self) -> bool {
        self.quiet_for.is_none() || self.computes || self.grows
    }
}

struct Shortage {
    pressure: Pressure,
    available: u64,
    reserve: u64,
    /// What the evictions under way will give back.
    coming: u64,
}

/// Asks for as many evictions as the shortage needs. It does not wait for them.
pub async fn evict(budget: &MemoryBudget) {
    let vms = budget.vms();
    let before: Vec<_> = vms.iter().map(VmUsage::measure).collect();
    sleep(SAMPLE).await;
    let mut candidates = Vec::new();
    let mut coming = 0;
    for (vm, before) in vms.iter().zip(before) {
        let usage = vm.measure();
        let candidate = Candidate {
            bytes: usage.private_bytes,
            quiet_for: vm.calls.quiet_for(),
            computes: usage.cpu_time.saturating_sub(before.cpu_time) > SAMPLE / 4,
            grows: usage.private_bytes >= before.private_bytes + MIN_GROWTH,
        };
        match vm.eviction.status() {
            EvictionStatus::Allowed => candidates.push((vm, candidate)),
            EvictionStatus::Requested { at, is_busy }
                if at.elapsed() < if is_busy { BUSY_TIMEOUT } else { IDLE_TIMEOUT } =>
            {
                coming += usage.private_bytes
            }
            _ => {}
        }
    }
    let Ok(pressure) = budget.measure() else { return };
    let (available, reserve) = budget.levels();
    for (vm, candidate) in choose(candidates, Shortage { pressure, available, reserve, coming }) {
        vm.eviction.request(candidate.is_busy());
    }
}

/// A VM that has work is evicted only to protect the host, and never just for a start that waits.
fn choose<T>(candidates: Vec<(T, Candidate)>, shortage: Shortage) -> Vec<(T, Candidate)> {
    let Shortage { pressure, available, reserve, coming } = shortage;
    let (mut busy, mut idle): (Vec<_>, Vec<_>) = candidates.into_iter().partition(|(_, own)| own.is_busy());
    match pressure {
        Pressure::None | Pressure::Tight => return Vec::new(),
        Pressure::Crowded => {
            idle.retain(|(_, own)| own.quiet_for >= Some(MIN_QUIET));
            busy.clear();
        }
        Pressure::Short => {}
    }
    idle.sort_by_key(|(_, own)| Reverse(own.quiet_for));
    busy.sort_by_key(|(_, own)| Reverse((own.grows, own.bytes)));

    let mut expected = available + coming;
    let mut chosen = Vec::new();
    for (name, own) in idle.into_iter().chain(busy) {
        let goal = if own.is_busy() { reserve } else { reserve + START_BYTES };
        // Memory that is still to come may come too late.
        let is_dangerous = own.grows && available < reserve / 2;
        if expected < goal || is_dangerous {
            expected += own.bytes;
            chosen.push((name, own));
        }
    }
    chosen
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    fn chosen(
        pressure: Pressure,
        available_mib: u64,
        coming_mib: u64,
        without: &[&str],
    ) -> Vec<&'static str> {
        let vm = |mib, quiet: Option<u64>, grows| Candidate {
            bytes: mib * MIB,
            quiet_for: quiet.map(Duration::from_secs),
            computes: grows,
            grows,
        };
        let mut candidates = vec![
            ("in a call", vm(30, None, false)),
            ("hog", vm(800, None, true)),
            ("between calls", vm(30, Some(1), false)),
            ("idle", vm(30, Some(6), false)),
            ("idlest", vm(30, Some(60), false)),
        ];
        candidates.retain(|(name, _)| !without.contains(name));
        let shortage = Shortage {
            pressure,
            available: available_mib * MIB,
            reserve: 200 * MIB,
            coming: coming_mib * MIB,
        };
        choose(candidates, shortage).into_iter().map(|(name, _)| name).collect()
    }

    #[test]
    fn idle_vms_go_first_and_then_the_one_that_grows() {
        assert_eq!(chosen(Pressure::Short, 190, 0, &[]), ["idlest", "idle", "between calls"]);
        assert_eq!(chosen(Pressure::Short, 105, 0, &[]), ["idlest", "idle", "between calls", "hog"]);
        assert_eq!(chosen(Pressure::Short, 190, 0, &["idlest", "idle", "between calls"]), ["hog"]);
        assert_eq!(chosen(Pressure::Short, 105, 800, &["hog"]), [""; 0], "the hog is on its way out");
    }

    #[test]
    fn growth_is_stopped_at_once_when_half_of_the_reserve_is_gone() {
        assert_eq!(chosen(Pressure::Short, 90, 500, &[]), ["hog"]);
    }

    #[test]
    fn a_start_displaces_only_as_many_idle_vms_as_it_needs() {
        assert_eq!(chosen(Pressure::Crowded, 250, 0, &[]), ["idlest"]);
        assert_eq!(chosen(Pressure::Crowded, 200, 0, &[]), ["idlest", "idle"]);
    }
}
