//! Giving the host back what the guest does not use.
//!
//! The balloon reports free pages by itself. But a guest fills free memory with its page cache and never empties that,
//! so DAMON drops what has gone cold.

use std::path::Path;
use std::{fs, io};

use crate::Context;
use crate::usage::field;

const BALLOON: &str = "/sys/bus/virtio/drivers/virtio_balloon";
/// In KiB, of page cache that no process maps.
const WORTH_SWEEPING: u64 = 4 << 10;

const SETTINGS: [(&str, &str, &str); 10] = [
    // Blocks of 32 KiB. Those of the usual 2 MiB are rare among what was once the page cache.
    ("page_reporting", "page_reporting_order", "3"),
    // By default it does nothing while half of memory is free, which is when there is most to give back.
    ("damon_reclaim", "wmarks_high", "1000"),
    ("damon_reclaim", "wmarks_mid", "1000"),
    ("damon_reclaim", "wmarks_low", "0"),
    // In microseconds. Each sample wakes an idle guest.
    ("damon_reclaim", "sample_interval", "1000000"),
    ("damon_reclaim", "aggr_interval", "5000000"),
    // A page goes when two sweeps, this far apart, find it unused.
    ("damon_reclaim", "min_age", "20000000"),
    // There is no swap.
    ("damon_reclaim", "skip_anon", "Y"),
    // A sweep that is cut short spends its time on free memory, and never reaches the cache.
    ("damon_reclaim", "quota_ms", "0"),
    ("damon_reclaim", "quota_sz", "0"),
];

pub(crate) fn configure() -> io::Result<()> {
    SETTINGS.into_iter().try_for_each(|(module, name, value)| set(module, name, value))
}

/// A sweep visits every page of memory, so DAMON runs only while it has something to find.
#[derive(Default)]
pub(crate) struct Sweeper {
    is_on: bool,
}

impl Sweeper {
    pub(crate) fn adjust(&mut self, meminfo: &str) -> io::Result<()> {
        let is_wanted = is_worth_sweeping(meminfo);
        if std::mem::replace(&mut self.is_on, is_wanted) == is_wanted {
            return Ok(());
        }
        set("damon_reclaim", "enabled", if is_wanted { "Y" } else { "N" })
    }
}

fn is_worth_sweeping(meminfo: &str) -> bool {
    let cached = field(meminfo, "Active(file):") + field(meminfo, "Inactive(file):");
    // What is mapped may be shared memory, which is not in that sum.
    let mapped = field(meminfo, "Mapped:").saturating_sub(field(meminfo, "Shmem:"));
    cached > mapped + WORTH_SWEEPING
}

/// Without a balloon nothing could be returned. A kernel that lacks a setting does without it.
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
            is_worth_sweeping(&format!(
                "Active(file): 1000 kB\nInactive(file): {cached} kB\nMapped: {mapped} kB\nShmem: {shared} kB\n"
            ))
        };
        assert!(!is_swept(2000, 0, 0) && is_swept(9000, 0, 0));
        assert!(!is_swept(9000, 8000, 0) && is_swept(9000, 500_000, 500_000));
    }
}
