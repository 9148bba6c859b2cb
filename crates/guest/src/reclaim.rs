//! Returns memory that the guest does not use to the host.
//!
//! The balloon reports free pages by itself. But a guest fills free memory with page cache and never empties it, so the
//! kernel's DAMON is set to drop the pages that have gone cold. Where the kernel lacks it, as Ubuntu's does, the
//! whole cache is dropped once the guest has been idle for as long.

use std::path::Path;
use std::{fs, io};

use crate::error::Context;
use crate::os::field;

const BALLOON: &str = "/sys/bus/virtio/drivers/virtio_balloon";
const DAMON: &str = "/sys/module/damon_reclaim/parameters/enabled";
/// Reclaim runs only if there is more page cache than this that no process maps.
const MIN_RECLAIMABLE_KIB: u64 = 4 << 10;
const MAX_IDLE_CPU_PERCENT: f32 = 10.0;
const MIN_IDLE_SAMPLES: u32 = 5;

const SETTINGS: [(&str, &str, &str); 10] = [
    // Report free blocks of 32 KiB. The default, 2 MiB, is rare in memory that once held page cache.
    ("page_reporting", "page_reporting_order", "3"),
    // By default DAMON does nothing while half of memory is free, which is when there is most to give back.
    ("damon_reclaim", "wmarks_high", "1000"),
    ("damon_reclaim", "wmarks_mid", "1000"),
    ("damon_reclaim", "wmarks_low", "0"),
    // The intervals are in microseconds. They are long, because each sample wakes an idle guest.
    ("damon_reclaim", "sample_interval", "1000000"),
    ("damon_reclaim", "aggr_interval", "5000000"),
    // A page is dropped when two sweeps, this far apart, find it unused.
    ("damon_reclaim", "min_age", "20000000"),
    // There is no swap.
    ("damon_reclaim", "skip_anon", "Y"),
    // No quotas: a sweep that is cut short spends its time on free memory, and never reaches the cache.
    ("damon_reclaim", "quota_ms", "0"),
    ("damon_reclaim", "quota_sz", "0"),
];

pub(crate) fn configure() -> io::Result<()> {
    SETTINGS.into_iter().try_for_each(|(module, name, value)| set(module, name, value))
}

#[derive(Default)]
pub(crate) struct Reclaimer {
    is_damon_on: bool,
    idle_samples: u32,
}

impl Reclaimer {
    /// Call this with each sample of usage.
    pub(crate) fn adjust(&mut self, meminfo: &str, cpu_percent: f32) -> io::Result<()> {
        let is_wanted = is_worth_reclaiming(meminfo) && Path::new(BALLOON).exists();
        if Path::new(DAMON).exists() {
            // A sweep visits every page of memory, so DAMON runs only while it has something to find.
            if std::mem::replace(&mut self.is_damon_on, is_wanted) != is_wanted {
                fs::write(DAMON, if is_wanted { "Y" } else { "N" })?;
            }
            return Ok(());
        }
        let is_idle = is_wanted && cpu_percent < MAX_IDLE_CPU_PERCENT;
        self.idle_samples = if is_idle { self.idle_samples + 1 } else { 0 };
        if self.idle_samples == MIN_IDLE_SAMPLES {
            self.idle_samples = 0;
            // The first keeps the kernel from logging the second, which drops the clean pages that no process maps.
            ["4", "1"].into_iter().try_for_each(|command| fs::write("/proc/sys/vm/drop_caches", command))?;
        }
        Ok(())
    }
}

fn is_worth_reclaiming(meminfo: &str) -> bool {
    let cached = field(meminfo, "Active(file):") + field(meminfo, "Inactive(file):");
    // `Mapped` includes shared memory, which `cached` does not.
    let mapped = field(meminfo, "Mapped:").saturating_sub(field(meminfo, "Shmem:"));
    cached > mapped + MIN_RECLAIMABLE_KIB
}

/// Sets a module's parameter, unless the kernel lacks it or there is no balloon to return memory through.
fn set(module: &str, name: &str, value: &str) -> io::Result<()> {
    let file = Path::new("/sys/module").join(module).join("parameters").join(name);
    if Path::new(BALLOON).exists() && file.exists() { fs::write(file, value).context(name) } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_cache_that_could_be_dropped_is_swept() {
        let is_swept = |cached: u64, mapped: u64, shared: u64| {
            is_worth_reclaiming(&format!(
                "Active(file): 1000 kB\nInactive(file): {cached} kB\nMapped: {mapped} kB\nShmem: {shared} kB\n"
            ))
        };
        assert!(!is_swept(2000, 0, 0) && is_swept(9000, 0, 0));
        assert!(!is_swept(9000, 8000, 0) && is_swept(9000, 500_000, 500_000));
    }
}
