//! Bounds the data that exists only on this host: running sandboxes' writes, and all that waits to be uploaded.
//!
//! A write that finds no room waits. Uploads make room, and [`crate::spill`] turns guests' writes into uploads.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Duration;

use aenv_store::{Store, allocated_bytes};

use crate::space::{Space, margin};
use crate::{OUTAGE_TIMEOUT, lock};

pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// The host's free space is measured again each time that this much has been written.
const STRIDE: u64 = 1 << 20;
/// When the host's disk is short of room, writable layers are spilled only if they hold more than this.
const MIN_SPILL: u64 = 16 << 20;

pub(crate) struct Budget {
    limit: u64,
    /// The directory of disks' writable layers, which stay until their next capture or spill.
    pub(crate) writable: PathBuf,
    /// The directory of memory captures and merges, which are about to be staged.
    pub(crate) passing: PathBuf,
    space: Space,
    store: Store,
    /// The last measurement plus all writes since. This only overestimates, so nothing is measured while it is low.
    estimate: AtomicU64,
    measuring: Mutex<()>,
    /// See [`Usage::ceiling`].
    ceiling: AtomicU64,
    /// Whether uploads are about to make much room.
    is_draining: AtomicBool,
}

#[derive(Clone, Copy)]
struct Usage {
    writable: u64,
    passing: u64,
    staged: u64,
    has_uploads: bool,
}

impl Usage {
    fn total(self) -> u64 {
        self.writable + self.passing + self.staged
    }

    /// The usage at which writes wait. It is the limit, unless most of that is taken by data that no upload will free,
    /// such as the memory of a failed capture: guests would then wait for ever.
    fn ceiling(self, limit: u64) -> u64 {
        if self.has_uploads { limit } else { limit.max(self.passing + self.staged + limit / 2) }
    }

    /// Nothing is spilled while uploads are backlogged, because that would only make more and smaller layers.
    fn should_spill(self, limit: u64) -> bool {
        let is_backlogged = self.has_uploads && self.staged > limit / 4;
        self.total() > high_water(limit) && self.writable > limit / 4 && !is_backlogged
    }
}

fn high_water(limit: u64) -> u64 {
    limit - limit / 4
}

impl Budget {
    pub(crate) fn new(limit: u64, writable: PathBuf, passing: PathBuf, space: Space, store: Store) -> Self {
        Self {
            limit,
            estimate: (store.staged_bytes() + allocated_bytes(&writable) + allocated_bytes(&passing)).into(),
            writable,
            passing,
            space,
            store,
            measuring: Mutex::default(),
            ceiling: limit.into(),
            is_draining: true.into(),
        }
    }

    pub(crate) fn watch_space(&self) -> ! {
        self.space.watch(&self.store)
    }

    /// Reserves `bytes` for a writable layer that holds `held` bytes. Fails with `WouldBlock` while there is no room.
    pub(crate) fn reserve(&self, bytes: u64, held: u64) -> io::Result<()> {
        let is_within = self.estimate.load(Relaxed) + margin(held) <= self.ceiling.load(Relaxed);
        if !(is_within && self.space.fits(bytes, held)) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.count(bytes);
        Ok(())
    }

    /// A capture pauses its guest, so this waits only while uploads make room, and otherwise exceeds the limit.
    pub(crate) fn reserve_for_capture(&self, bytes: u64) -> io::Result<()> {
        if self.estimate.load(Relaxed) > self.limit && self.is_draining.load(Relaxed) {
            return Err(ErrorKind::WouldBlock.into());
        }
        self.count(bytes);
        self.space.check_for_capture()
    }

    /// Returns whether to spill writable layers. It measures only when room is short, so it can be called often.
    pub(crate) fn review(&self) -> bool {
        // A spill frees space on a full disk only if the store is on another one.
        let is_store_remote = self.store.is_remote();
        let estimate = self.estimate.load(Relaxed);
        let may_free_disk = is_store_remote && estimate > MIN_SPILL && self.space.is_short(estimate);
        if estimate <= high_water(self.limit) && !may_free_disk {
            self.ceiling.store(self.limit, Relaxed);
            return false;
        }
        let usage = self.measure();
        let is_draining =
            usage.has_uploads && usage.staged > self.limit / 4 && self.store.upload_error().is_none();
        self.is_draining.store(is_draining, Relaxed);
        self.ceiling.store(usage.ceiling(self.limit), Relaxed);
        let frees_disk = is_store_remote && usage.writable > MIN_SPILL && self.space.is_short(usage.writable);
        usage.should_spill(self.limit) || (frees_disk && !usage.has_uploads)
    }

    /// Whether background work may use `bytes`. Half of the limit is kept for guests.
    pub(crate) fn can_spare(&self, bytes: u64) -> bool {
        self.measure().total() + bytes <= self.limit / 2
    }

    /// Blocks until there is room to spare, or nothing is left to upload.
    pub(crate) fn wait_to_import(&self) -> io::Result<()> {
        self.store
            .wait_for_uploads(OUTAGE_TIMEOUT, || Ok(self.can_spare(0) || self.store.waiting()? == 0))
            .map_err(|error| io::Error::other(format!("staging is full: {error}")))
    }

    pub(crate) fn unsealed_bytes(&self) -> u64 {
        allocated_bytes(&self.writable)
    }

    fn count(&self, bytes: u64) {
        let before = self.estimate.fetch_add(bytes, Relaxed);
        if before / STRIDE != (before + bytes) / STRIDE {
            self.space.measure();
        }
    }

    /// Measures the directories, which also accounts for what the API server has staged.
    fn measure(&self) -> Usage {
        let _only_one = lock(&self.measuring);
        let before = self.estimate.load(Relaxed);
        let usage = Usage {
            writable: self.unsealed_bytes(),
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
            for (writable, passing) in
                sizes().flat_map(|writable| sizes().map(move |other| (writable, other)))
            {
                let usage = Usage { writable, passing, staged: passing / 3, has_uploads: false };
                let waits = usage.total() + margin(writable) > usage.ceiling(limit);
                assert!(!waits || usage.should_spill(limit), "{writable} and {passing} of {limit}");
            }
        }
    }

    #[test]
    fn nothing_is_spilled_while_there_is_room_or_a_backlog() {
        let usage = Usage { writable: 700, passing: 0, staged: 0, has_uploads: true };
        assert!(!usage.should_spill(1000));
        assert!(Usage { staged: 100, ..usage }.should_spill(1000));
        assert!(!Usage { staged: 300, ..usage }.should_spill(1000));
        assert_eq!(Usage { staged: 900, ..usage }.ceiling(1000), 1000);
    }
}
