//! The bound on what is on this host alone: running sandboxes' writes, and all that waits to be uploaded.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aenv_store::{Store, allocated_bytes};

use crate::{OUTAGE_PATIENCE, lock};

const POLL_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Budget {
    limit: u64,
    /// Guests' writes, which stay until their next capture.
    pub(crate) drafts: PathBuf,
    /// Captures of memory and merges, which are about to be staged.
    pub(crate) passing: PathBuf,
    store: Store,
    /// The last measure and all written since. That is too much if anything, so measuring can wait until it is over.
    estimate: AtomicU64,
    /// Since when it has been over, with no upload to mend that. It is shared, so each write does not wait anew.
    stuck_since: Mutex<Option<Instant>>,
}

impl Budget {
    pub(crate) fn new(limit: u64, drafts: PathBuf, passing: PathBuf, store: Store) -> Self {
        Self {
            limit,
            drafts,
            passing,
            estimate: store.staged_bytes().into(),
            store,
            stuck_since: Mutex::default(),
        }
    }

    /// Says whether there is surely room.
    pub(crate) fn reserve_at_once(&self, bytes: u64) -> bool {
        self.estimate.fetch_add(bytes, Relaxed) + bytes <= self.limit
    }

    /// Waits while uploads can make room.
    pub(crate) fn reserve(&self, bytes: u64) -> io::Result<()> {
        if self.reserve_at_once(bytes) {
            return Ok(());
        }
        loop {
            let mut stuck_since = lock(&self.stuck_since);
            let is_within = self.measure(bytes) <= self.limit;
            let is_draining = self.store.waiting()? > 0 && self.store.trouble().is_none();
            stuck_since.take_if(|_| is_within || is_draining);
            if is_within {
                return Ok(());
            }
            if self.draft_bytes() + bytes > self.limit
                || stuck_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE_PATIENCE
            {
                tracing::error!(
                    "--staging-size is used up: raise it, or pause or kill sandboxes that have written much"
                );
                return Err(io::ErrorKind::StorageFull.into());
            }
            drop(stuck_since);
            std::thread::sleep(POLL_INTERVAL);
        }
    }

    /// For work that can wait, and must leave guests their room.
    pub(crate) fn can_spare(&self, bytes: u64) -> bool {
        let _only_one = lock(&self.stuck_since);
        self.measure(0) + bytes <= self.limit / 2
    }

    /// An import goes on when there is room to spare, or nothing more to upload.
    pub(crate) fn wait_to_import(&self) -> io::Result<()> {
        self.store
            .wait_for_uploads(OUTAGE_PATIENCE, || Ok(self.can_spare(0) || self.store.waiting()? == 0))
            .map_err(|error| io::Error::other(format!("staging is full: {error}")))?;
        self.reserve(0)
    }

    pub(crate) fn draft_bytes(&self) -> u64 {
        allocated_bytes(&self.drafts)
    }

    /// With `coming` bytes more. It also finds what the API server has staged. The caller holds the lock.
    fn measure(&self, coming: u64) -> u64 {
        let before = self.estimate.load(Relaxed);
        let total = self.draft_bytes() + allocated_bytes(&self.passing) + self.store.staged_bytes() + coming;
        self.estimate.update(Relaxed, Relaxed, |now| total + (now - before));
        total
    }
}
