//! Tracks the free space on the host's disk, which other programs use too. The last of it is kept for running guests.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aenv_store::{Ballast, Store, free_bytes};

/// Captures leave this much free, so that a guest can go on writing after its capture has failed.
const RESERVE: u64 = 64 << 20;
/// Released if the disk fills up anyway, so that guests can run for a while longer.
const BALLAST: u64 = 32 << 20;
const NEARLY_FULL: u64 = 4 << 20;

/// The room that a writable layer of `held` bytes must leave free. So the largest layer is the first to wait, and a
/// sandbox that fills its disk never takes the last of the room from the others.
pub(crate) fn margin(held: u64) -> u64 {
    held / 8
}

pub(crate) struct Space {
    directory: PathBuf,
    /// The free bytes at the last measurement.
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
            ballast.release(BALLAST, NEARLY_FULL);
            self.measure();
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    pub(crate) fn measure(&self) -> u64 {
        let free = free_bytes(&self.directory);
        self.free.store(free, Relaxed);
        free
    }

    /// Whether `bytes` more fit in a writable layer that holds `held` bytes, by the last measurement.
    pub(crate) fn fits(&self, bytes: u64, held: u64) -> bool {
        bytes + margin(held) <= self.free.load(Relaxed)
    }

    /// Whether a writable layer that holds `held` bytes is about to run out of room, by the last measurement.
    pub(crate) fn is_short(&self, held: u64) -> bool {
        !self.fits(RESERVE, held)
    }

    pub(crate) fn check_for_capture(&self) -> io::Result<()> {
        if self.free.load(Relaxed) >= RESERVE || self.measure() >= RESERVE {
            return Ok(());
        }
        Err(io::Error::new(
            ErrorKind::StorageFull,
            "the host's disk is full: make room under the server's home",
        ))
    }
}
