//! Operations on the sandbox's disk: sync, freeze, grow, and access to the files outside the root.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use aenv_sync::blocking;
use tokio::sync::Mutex;

use crate::os;

const FREEZE: libc::Ioctl = 0xC004_5877;
const THAW: libc::Ioctl = 0xC004_5878;

/// An overlay's upper directory, which receives or once received the writes to one part of the root.
#[derive(Clone)]
pub(crate) struct Upper {
    /// Where the overlay is mounted.
    pub(crate) place: PathBuf,
    /// The directory's name in the root of the disk.
    pub(crate) name: String,
}

/// A handle to the mounted disk, which cannot be reached by any path from the sandbox's root.
#[derive(Clone, Default)]
pub(crate) struct Disk {
    root: Arc<Mutex<Option<File>>>,
    uppers: Arc<OnceLock<Vec<Upper>>>,
}

impl Disk {
    pub(crate) async fn set(&self, root: File, uppers: Vec<Upper>) {
        *self.root.lock().await = Some(root);
        let _ = self.uppers.set(uppers);
    }

    pub(crate) fn uppers(&self) -> Vec<Upper> {
        self.uppers.get().cloned().unwrap_or_default()
    }

    /// The path stays valid for as long as the agent runs.
    pub(crate) async fn path(&self) -> io::Result<PathBuf> {
        Ok(os::path_of(self.root.lock().await.as_ref().ok_or(io::ErrorKind::NotFound)?))
    }

    pub(crate) async fn sync(&self) -> io::Result<()> {
        let root = self.root.lock().await.as_ref().ok_or(io::ErrorKind::NotFound)?.try_clone()?;
        blocking(move || Ok(rustix::fs::syncfs(root)?)).await
    }

    pub(crate) async fn freeze(&self) -> io::Result<()> {
        // The thread holds the lock, so a thaw comes after it even if the host has given up on this request.
        let disk = self.root.clone().lock_owned().await;
        blocking(move || disk.iter().try_for_each(|root| control(root, FREEZE))).await
    }

    /// Grows the filesystem. The drive beneath it is already large enough for any size.
    pub(crate) async fn grow(&self, bytes: u64) -> io::Result<()> {
        const RESIZE: libc::Ioctl = 0x4008_6610;
        let disk = self.root.lock().await;
        let root = disk.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let blocks = bytes / rustix::fs::fstatvfs(root)?.f_bsize;
        // SAFETY: the request reads one `u64`, which outlives the call.
        os::check(unsafe { libc::ioctl(root.as_raw_fd(), RESIZE, &raw const blocks) })
    }

    pub(crate) async fn thaw(&self) {
        // Thawing fails if the disk is not frozen, which is the usual case.
        let _ = self.root.lock().await.as_ref().map(|root| control(root, THAW));
    }
}

fn control(root: &File, request: libc::Ioctl) -> io::Result<()> {
    // SAFETY: both requests ignore their argument.
    os::check(unsafe { libc::ioctl(root.as_raw_fd(), request, 0) })
}
