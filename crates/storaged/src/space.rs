//! The free space of the host's disk, which others use too. Its last part is for what keeps sandboxes alive.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aenv_store::{Ballast, Store, free_bytes};

use crate::budget::margin;

/// Captures leave this much, so that after one has failed its guest can go on writing.
const RESERVE: u64 = 64 << 20;
/// Given up when the disk is full all the same, for guests to live on for a while.
const BALLAST: u64 = 32 << 20;
const NEARLY_NOTHING: u64 = 4 << 20;

pub(crate) struct Space {
    directory: PathBuf,
    /// At the last measure.
    free: AtomicU64,
}

impl Space {
    pub(crate) fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), free: free_bytes(directory).into() }
    }

    pub(crate) fn watch(&self, store: &Store) -> ! {
        let ballast = Ballast::new(self.directory.join("ballast"), BALLAST);
        loop {
            store.refill_reserve();
            ballast.refill();
            ballast.release(BALLAST, NEARLY_NOTHING);
            self.measure();
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    pub(crate) fn measure(&self) -> u64 {
        let free = free_bytes(&self.directory);
        self.free.store(free, Relaxed);
        free
    }

    /// By the last measure, for a draft that has `held` bytes.
    pub(crate) fn fits(&self, bytes: u64, held: u64) -> bool {
        bytes + margin(held) <= self.free.load(Relaxed)
    }

    /// Whether a draft that has `held` bytes is about to find no room, by the last measure.
    pub(crate) fn is_short(&self, held: u64) -> bool {
        !self.fits(RESERVE, held)
    }

    pub(crate) fn check_for_capture(&self) -> io::Result<()> {
        check(self.free.load(Relaxed) >= RESERVE || self.measure() >= RESERVE)
    }
}

/// Fails if a capture of volumes in `directory` would.
pub(crate) fn check_for_capture(directory: &Path) -> io::Result<()> {
    Space::new(directory).check_for_capture()
}

fn check(fits: bool) -> io::Result<()> {
    let full = || {
        io::Error::new(ErrorKind::StorageFull, "the host's disk is full: make room under the server's home")
    };
    fits.then_some(()).ok_or_else(full)
}
