//! What a sandbox has used over all of its VMs, as the host has measured it.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::VmId;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Usage {
    pub totals: Counters,
    /// For how long it has had a VM.
    pub running_millis: u64,
    pub memory_byte_seconds: u64,
    pub peak_memory_bytes: u64,
    /// The time up to which the current VM is counted.
    counted_until: Option<Timestamp>,
    /// The VM that was last sampled, and its counters then.
    last: Option<(VmId, Counters)>,
    /// The next VM has the network device of the last, whose counters go on.
    keeps_link: bool,
}

/// Sizes are in bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counters {
    pub cpu_millis: u64,
    pub disk_read: u64,
    pub disk_written: u64,
    pub sent: u64,
    pub received: u64,
}

/// The counters run from the VM's start.
#[derive(Clone, Debug)]
pub struct Sample {
    pub vm: VmId,
    pub counters: Counters,
    pub memory_bytes: u64,
}

impl Usage {
    /// For a VM that starts, or that continues after a pause.
    pub fn begin(&mut self, now: Timestamp, keeps_link: bool) {
        self.counted_until = Some(now);
        self.keeps_link = keeps_link;
    }

    /// Counts the time until `now`. A VM that has exited gives no `sample`.
    pub fn add(&mut self, now: Timestamp, sample: Option<Sample>) {
        let since = self.counted_until.replace(now).unwrap_or(now);
        let time = Duration::try_from(now.duration_since(since)).unwrap_or_default();
        self.running_millis += u64::try_from(time.as_millis()).unwrap_or_default();
        let Some(Sample { vm, counters: new, memory_bytes }) = sample else { return };
        let byte_seconds = u64::try_from(u128::from(memory_bytes) * time.as_millis() / 1000);
        self.memory_byte_seconds = self.memory_byte_seconds.saturating_add(byte_seconds.unwrap_or(u64::MAX));
        self.peak_memory_bytes = self.peak_memory_bytes.max(memory_bytes);

        let old = match self.last.replace((vm.clone(), new)) {
            Some((last, old)) if last == vm => old,
            Some((_, Counters { sent, received, .. })) if self.keeps_link => {
                Counters { sent, received, ..Counters::default() }
            }
            _ => Counters::default(),
        };
        // A counter that has fallen has started again, as those of the disk do with the storage daemon.
        let growth =
            |of: fn(Counters) -> u64| of(self.totals) + of(new).checked_sub(of(old)).unwrap_or(of(new));
        self.totals = Counters {
            cpu_millis: growth(|it| it.cpu_millis),
            disk_read: growth(|it| it.disk_read),
            disk_written: growth(|it| it.disk_written),
            sent: growth(|it| it.sent),
            received: growth(|it| it.received),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_counts_twice_and_a_pause_does_not_count() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let sample = |vm: &VmId, count| {
            let counters = Counters { cpu_millis: count, sent: count, ..Counters::default() };
            Some(Sample { vm: vm.clone(), counters, memory_bytes: 10 })
        };
        let [first, second, evicted] = [(); 3].map(|()| VmId::random());
        let mut usage = Usage::default();
        // The first VM is kept through a pause, and the last comes back into the link of the one before.
        for (start, vm, count) in [(0, &first, 5), (10, &first, 7), (20, &second, 100), (30, &evicted, 130)] {
            usage.begin(at(start), *vm == evicted);
            usage.add(at(start + 1), sample(vm, count));
            usage.add(at(start + 2), sample(vm, count));
        }
        assert_eq!((usage.totals.cpu_millis, usage.totals.sent), (237, 137));
        assert_eq!((usage.running_millis, usage.memory_byte_seconds), (8000, 80));
    }
}
