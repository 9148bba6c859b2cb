//! The free space of the host's disk, which others use too. Its last part is for what keeps sandboxes alive.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustix::fs::FallocateFlags;

use crate::budget::margin;

/// Captures leave this much, so that after one has failed its guest can go on writing.
const RESERVE: u64 = 64 << 20;
/// Given up when the disk is full all the same, for guests and the catalog to live on.
const BALLAST: u64 = 32 << 20;
const NEARLY_NOTHING: u64 = 4 << 20;

pub(crate) struct Space {
    directory: PathBuf,
    /// At the last measure.
    free: AtomicU64,
}

impl Space {
    pub(crate) fn new(directory: &Path) -> Self {
        Self { directory: directory.into(), free: free_in(directory).into() }
    }

    pub(crate) fn watch(&self) -> ! {
        let ballast = self.directory.join("ballast");
        loop {
            let free = self.measure();
            if free < NEARLY_NOTHING {
                let _ = fs::remove_file(&ballast);
            } else if free > RESERVE + 2 * BALLAST
                && let Ok(file) = File::create_new(&ballast)
            {
                let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, BALLAST);
            }
            std::thread::sleep(Duration::from_millis(500));
        }
    }

    pub(crate) fn measure(&self) -> u64 {
        let free = free_in(&self.directory);
        self.free.store(free, Relaxed);
        free
    }

    /// By the last measure, for a draft that has `held` bytes.
    pub(crate) fn fits(&self, bytes: u64, held: u64) -> bool {
        bytes + margin(held) <= self.free.load(Relaxed)
    }

    pub(crate) fn check_for_write(&self, bytes: u64, held: u64) -> io::Result<()> {
        check(bytes + margin(held) <= self.measure())
    }

    pub(crate) fn check_for_capture(&self) -> io::Result<()> {
        check(self.free.load(Relaxed) >= RESERVE || self.measure() >= RESERVE)
    }
}

/// Fails if a capture of volumes in `directory` would.
pub(crate) fn check_for_capture(directory: &Path) -> io::Result<()> {
    Space::new(directory).check_for_capture()
}

/// A filesystem that tells nothing is taken to have room.
pub(crate) fn free_in(directory: &Path) -> u64 {
    let told = rustix::fs::statvfs(directory).ok().filter(|disk| disk.f_blocks > 0);
    told.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize))
}

fn check(fits: bool) -> io::Result<()> {
    let full = || {
        io::Error::new(ErrorKind::StorageFull, "the host's disk is full: make room under the server's home")
    };
    fits.then_some(()).ok_or_else(full)
}
