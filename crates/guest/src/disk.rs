//! The disk as a whole: writing out the memory that caches it, and reaching what lies beside the root.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::PathBuf;
use std::sync::Arc;

use tokio::sync::Mutex;

const FREEZE: libc::Ioctl = 0xC004_5877;
const THAW: libc::Ioctl = 0xC004_5878;

/// The mounted disk, which no path leads to from the sandbox's root.
#[derive(Default)]
pub(crate) struct Disk(Arc<Mutex<Option<File>>>);

impl Disk {
    pub(crate) async fn set(&self, root: File) {
        *self.0.lock().await = Some(root);
    }

    /// Good for as long as the agent runs.
    pub(crate) async fn path(&self) -> io::Result<PathBuf> {
        Ok(crate::path_of(self.0.lock().await.as_ref().ok_or(io::ErrorKind::NotFound)?))
    }

    pub(crate) async fn sync(&self) -> io::Result<()> {
        let root = self.0.lock().await.as_ref().ok_or(io::ErrorKind::NotFound)?.try_clone()?;
        Ok(tokio::task::spawn_blocking(move || rustix::fs::syncfs(root)).await??)
    }

    pub(crate) async fn freeze(&self) -> io::Result<()> {
        // The thread holds the lock, so a thaw comes after it even if the host has given up on this request.
        let disk = self.0.clone().lock_owned().await;
        tokio::task::spawn_blocking(move || disk.iter().try_for_each(|root| control(root, FREEZE))).await?
    }

    /// The drive has room for any size.
    pub(crate) async fn grow(&self, bytes: u64) -> io::Result<()> {
        const RESIZE: libc::Ioctl = 0x4008_6610;
        let disk = self.0.lock().await;
        let root = disk.as_ref().ok_or(io::ErrorKind::NotFound)?;
        let blocks = bytes / rustix::fs::fstatvfs(root)?.f_bsize;
        // SAFETY: the request reads one `u64`, which outlives the call.
        match unsafe { libc::ioctl(root.as_raw_fd(), RESIZE, &raw const blocks) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(()),
        }
    }

    pub(crate) async fn thaw(&self) {
        // It fails if the disk is not frozen, as it mostly is not.
        let _ = self.0.lock().await.as_ref().map(|root| control(root, THAW));
    }
}

fn control(root: &File, request: libc::Ioctl) -> io::Result<()> {
    // SAFETY: both requests ignore their argument.
    match unsafe { libc::ioctl(root.as_raw_fd(), request, 0) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
