//! Giving the host back what the guest does not use.
//!
//! The balloon reports free pages by itself. But a guest fills free memory with its page cache and never empties that,
//! so DAMON drops what has gone cold.

use std::path::Path;
use std::{fs, io};

use crate::Context;

const BALLOON: &str = "/sys/bus/virtio/drivers/virtio_balloon";

const SETTINGS: [(&str, &str, &str); 11] = [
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
    ("damon_reclaim", "enabled", "Y"),
];

/// Without a balloon nothing could be returned. A kernel that lacks a setting does without it.
pub(crate) fn start() -> io::Result<()> {
    for (module, name, value) in SETTINGS {
        let file = Path::new("/sys/module").join(module).join("parameters").join(name);
        if Path::new(BALLOON).exists() && file.exists() {
            fs::write(file, value).context(name)?;
        }
    }
    Ok(())
}
