//! The bound on what is on this host alone: running sandboxes' writes, and all that waits to be uploaded.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use aenv_store::{Store, allocated_bytes};

use crate::{OUTAGE_PATIENCE, lock};

pub(crate) struct Budget {
    limit: u64,
    drafts: PathBuf,
    store: Store,
    /// The last measure and all written since. That is too much if anything, so measuring can wait until it is over.
    estimate: AtomicU64,
    measuring: Mutex<()>,
}

impl Budget {
    pub(crate) fn new(limit: u64, drafts: PathBuf, store: Store) -> Self {
        Self { limit, drafts, estimate: store.staged_bytes().into(), store, measuring: Mutex::default() }
    }

    /// Waits while uploads can make room.
    pub(crate) fn reserve(&self, bytes: u64) -> io::Result<()> {
        if self.estimate.fetch_add(bytes, Relaxed) + bytes <= self.limit {
            Ok(())
        } else {
            self.wait_for(bytes)
        }
    }

    /// Measures afresh, so it also sees what the API server has staged.
    pub(crate) fn wait_for(&self, bytes: u64) -> io::Result<()> {
        let began = Instant::now();
        loop {
            let drafts = {
                let _only_one = lock(&self.measuring);
                let (before, drafts) = (self.estimate.load(Relaxed), self.draft_bytes() + bytes);
                let total = drafts + self.store.staged_bytes();
                self.estimate.update(Relaxed, Relaxed, |now| total + (now - before));
                if total <= self.limit {
                    return Ok(());
                }
                drafts
            };
            if drafts > self.limit || began.elapsed() > OUTAGE_PATIENCE {
                let message = "the host's --staging-size is used up: raise it, or pause or kill sandboxes that have written much";
                tracing::error!("{message}");
                return Err(io::Error::new(io::ErrorKind::StorageFull, message));
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    pub(crate) fn draft_bytes(&self) -> u64 {
        allocated_bytes(&self.drafts)
    }
}
