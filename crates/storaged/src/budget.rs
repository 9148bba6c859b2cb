//! The bound on what is on this host alone: running sandboxes' writes, and all that waits to be uploaded.
//!
//! A write that finds no room waits. Uploads make room, and [`crate::spill`] lets them have what guests have written.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use aenv_store::{Store, allocated_bytes};

use crate::space::Space;
use crate::{OUTAGE_TIMEOUT, lock};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The host's disk is measured each time that this much has been written.
const STRIDE: u64 = 1 << 20;
/// Less is not worth a layer when it is the host's disk that is short of room.
const MIN_SPILL: u64 = 16 << 20;

/// What a draft that has `held` bytes must leave free. So the largest is the first to wait, and a sandbox that
/// fills its disk never takes the last of the room from the others.
pub(crate) fn margin(held: u64) -> u64 {
    held / 8
}

pub(crate) struct Budget {
    limit: u64,
    /// Guests' writes, which stay until their next capture or spill.
    pub(crate) drafts: PathBuf,
    /// Captures of memory and merges, which are about to be staged.
    pub(crate) passing: PathBuf,
    pub(crate) space: Space,
    pub(crate) store: Store,
    /// The last measure and all written since. That is too much if anything, so measuring can wait until it is high.
    estimate: AtomicU64,
    measuring: Mutex<()>,
    /// See [`Usage::ceiling`].
    ceiling: AtomicU64,
    /// Whether uploads are about to make much room.
    is_draining: AtomicBool,
}

#[derive(Clone, Copy)]
struct Usage {
    drafts: u64,
    passing: u64,
    staged: u64,
    has_uploads: bool,
}

impl Usage {
    fn total(self) -> u64 {
        self.drafts + self.passing + self.staged
    }

    /// The limit, unless most of it is taken by what no upload will free, such as the memory of a failed capture.
    /// Guests must not wait for that.
    fn ceiling(self, limit: u64) -> u64 {
        if self.has_uploads { limit } else { limit.max(self.passing + self.staged + limit / 2) }
    }

    /// Spilling waits for a backlog of uploads, behind which it would only make more and smaller layers.
    fn should_spill(self, limit: u64) -> bool {
        let is_backlogged = self.has_uploads && self.staged > limit / 4;
        self.total() > high_water(limit) && self.drafts > limit / 4 && !is_backlogged
    }
}

fn high_water(limit: u64) -> u64 {
    limit - limit / 4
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
            measuring: Mutex::default(),
            ceiling: limit.into(),
            is_draining: true.into(),
        }
    }

    /// For a draft that has `held` bytes. Fails with `WouldBlock` while there is no room.
    pub(crate) fn reserve(&self, bytes: u64, held: u64) -> io::Result<()> {
        let is_within = self.estimate.load(Relaxed) + margin(held) <= self.ceiling.load(Relaxed);
        if !(is_within && self.space.fits(bytes, held)) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.count(bytes);
        Ok(())
    }

    /// A guest stands still for its capture, so that waits only while uploads make room, and otherwise passes the limit.
    pub(crate) fn reserve_for_capture(&self, bytes: u64) -> io::Result<()> {
        if self.estimate.load(Relaxed) > self.limit && self.is_draining.load(Relaxed) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.count(bytes);
        self.space.check_for_capture()
    }

    /// Measures what is used, if room is short, and says whether drafts should be spilled. Call it often.
    ///
    /// A spill helps a full disk only if the store is elsewhere, which `is_store_far` says.
    pub(crate) fn review(&self, is_store_far: bool) -> bool {
        let estimate = self.estimate.load(Relaxed);
        let may_free_disk = is_store_far && estimate > MIN_SPILL && self.space.is_short(estimate);
        if estimate <= high_water(self.limit) && !may_free_disk {
            self.ceiling.store(self.limit, Relaxed);
            return false;
        }
        let usage = self.measure();
        let is_draining =
            usage.has_uploads && usage.staged > self.limit / 4 && self.store.trouble().is_none();
        self.is_draining.store(is_draining, Relaxed);
        self.ceiling.store(usage.ceiling(self.limit), Relaxed);
        let frees_disk = is_store_far && usage.drafts > MIN_SPILL && self.space.is_short(usage.drafts);
        usage.should_spill(self.limit) || (frees_disk && !usage.has_uploads)
    }

    /// For work that can wait, and must leave guests their room.
    pub(crate) fn can_spare(&self, bytes: u64) -> bool {
        self.measure().total() + bytes <= self.limit / 2
    }

    /// An import goes on when there is room to spare, or nothing more to upload.
    pub(crate) fn wait_to_import(&self) -> io::Result<()> {
        self.store
            .wait_for_uploads(OUTAGE_TIMEOUT, || Ok(self.can_spare(0) || self.store.waiting()? == 0))
            .map_err(|error| io::Error::other(format!("staging is full: {error}")))
    }

    pub(crate) fn draft_bytes(&self) -> u64 {
        allocated_bytes(&self.drafts)
    }

    fn count(&self, bytes: u64) {
        let before = self.estimate.fetch_add(bytes, Relaxed);
        if before / STRIDE != (before + bytes) / STRIDE {
            self.space.measure();
        }
    }

    /// It also finds what the API server has staged.
    fn measure(&self) -> Usage {
        let _only_one = lock(&self.measuring);
        let before = self.estimate.load(Relaxed);
        let usage = Usage {
            drafts: self.draft_bytes(),
            passing: allocated_bytes(&self.passing),
            staged: self.store.staged_bytes(),
            has_uploads: self.store.waiting().is_ok_and(|count| count > 0),
        };
        self.estimate.update(Relaxed, Relaxed, |now| usage.total() + (now - before));
        usage
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_that_waits_always_has_an_upload_or_a_spill_to_wait_for() {
        let sizes = || (0..40).map(|step| step * 50);
        for limit in [0, 7, 1000] {
            for (drafts, passing) in sizes().flat_map(|drafts| sizes().map(move |other| (drafts, other))) {
                let usage = Usage { drafts, passing, staged: passing / 3, has_uploads: false };
                let waits = usage.total() + margin(drafts) > usage.ceiling(limit);
                assert!(!waits || usage.should_spill(limit), "{drafts} and {passing} of {limit}");
            }
        }
    }

    #[test]
    fn nothing_is_spilled_while_there_is_room_or_a_backlog() {
        let usage = Usage { drafts: 700, passing: 0, staged: 0, has_uploads: true };
        assert!(!usage.should_spill(1000));
        assert!(Usage { staged: 100, ..usage }.should_spill(1000));
        assert!(!Usage { staged: 300, ..usage }.should_spill(1000));
        assert_eq!(Usage { staged: 900, ..usage }.ceiling(1000), 1000);
    }
}
