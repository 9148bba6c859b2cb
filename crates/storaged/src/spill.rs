//! Spilling makes room in staging by sealing running VMs' writable layers and uploading them. The VMs do not notice.
//!
//! A spilled layer joins its disk's stack, which the next capture names. Until the VM is gone, a GC root of the
//! daemon's own names the stack, which gets it uploaded and keeps it from collection.

use std::io;
use std::time::{Duration, SystemTime};

use crate::budget::POLL_INTERVAL;
use crate::exports::Exports;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(6 * 3600);
/// The wait after a failure, which is most likely a full disk.
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

pub(crate) fn keep_spilling(exports: &Exports) -> ! {
    // The first renewal is immediate, because a previous daemon may have died before it wrote a GC root.
    let mut renewal = SystemTime::UNIX_EPOCH;
    loop {
        if exports.budget.review()
            && let Err(error) = spill_largest(exports)
        {
            tracing::warn!("cannot seal a sandbox's writes for upload: {error}");
            renewal = SystemTime::now() + RETRY_INTERVAL;
            std::thread::sleep(RETRY_INTERVAL);
        }
        if SystemTime::now() >= renewal {
            let failures = exports.all().iter().filter(|own| own.renew_spill_root().is_err()).count();
            renewal = SystemTime::now() + if failures == 0 { RENEWAL_INTERVAL } else { RETRY_INTERVAL };
        }
        std::thread::sleep(POLL_INTERVAL);
    }
}

/// Spills at least half of all unsealed bytes, in as few layers as possible.
fn spill_largest(exports: &Exports) -> io::Result<()> {
    let mut sizes: Vec<_> =
        exports.all().into_iter().map(|own| (own.disk.device().unsealed_bytes(), own)).collect();
    sizes.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
    let mut wanted = sizes.iter().map(|(bytes, _)| bytes).sum::<u64>() / 2;
    for (bytes, attachment) in sizes {
        if attachment.spill()? {
            if bytes > wanted {
                break;
            }
            wanted -= bytes;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests;
