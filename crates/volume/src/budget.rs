//! The bound on what is on this host alone: running sandboxes' writes, and all that waits to be uploaded.

use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use aenv_store::{Store, allocated_bytes};

use crate::space::Space;
use crate::{OUTAGE_PATIENCE, lock};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The host's disk is measured each time that this much has been written.
const STRIDE: u64 = 1 << 20;

/// What a draft that has `held` bytes must leave free. So the largest is the first to be refused, and a sandbox that
/// fills its disk never takes the last of the room from the others.
pub(crate) fn margin(held: u64) -> u64 {
    held / 8
}

pub(crate) struct Budget {
    limit: u64,
    /// Guests' writes, which stay until their next capture.
    pub(crate) drafts: PathBuf,
    /// Captures of memory and merges, which are about to be staged.
    pub(crate) passing: PathBuf,
    pub(crate) space: Space,
    store: Store,
    /// The last measure and all written since. That is too much if anything, so measuring can wait until it is over.
    estimate: AtomicU64,
    /// Since when it has been over, with no upload to mend that. It is shared, so each write does not wait anew.
    stuck_since: Mutex<Option<Instant>>,
}

impl Budget {
    pub(crate) fn new(limit: u64, drafts: PathBuf, passing: PathBuf, space: Space, store: Store) -> Self {
        Self {
            limit,
            estimate: (store.staged_bytes() + allocated_bytes(&drafts) + allocated_bytes(&passing)).into(),
            drafts,
            passing,
            space,
            store,
            stuck_since: Mutex::default(),
        }
    }

    /// Says whether there is surely room, for a draft that has `held` bytes.
    pub(crate) fn reserve_at_once(&self, bytes: u64, held: u64) -> bool {
        let before = self.estimate.fetch_add(bytes, Relaxed);
        if before / STRIDE != (before + bytes) / STRIDE {
            self.space.measure();
        }
        before + bytes + margin(held) <= self.limit && self.space.fits(bytes, held)
    }

    /// Waits while uploads can make room.
    pub(crate) fn reserve(&self, bytes: u64, held: u64, is_abandoned: impl Fn() -> bool) -> io::Result<()> {
        if self.reserve_at_once(bytes, held) {
            return Ok(());
        }
        let limit = self.limit.saturating_sub(margin(held));
        loop {
            let mut stuck_since = lock(&self.stuck_since);
            let is_within = self.measure(bytes) <= limit;
            let is_draining = self.store.waiting()? > 0 && self.store.trouble().is_none();
            stuck_since.take_if(|_| is_within || is_draining);
            if is_within {
                return Ok(());
            }
            if self.draft_bytes() + bytes > limit
                || stuck_since.get_or_insert_with(Instant::now).elapsed() > OUTAGE_PATIENCE
                || is_abandoned()
            {
                return Err(io::Error::new(
                    io::ErrorKind::StorageFull,
                    "--staging-size is used up: raise it, or pause or kill sandboxes that have written much",
                ));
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
        self.reserve(0, 0, || false)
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
