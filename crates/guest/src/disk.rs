//! Operations on the sandbox's disk: sync, freeze, grow, and access to the files outside the root.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use aenv_sync::{blocking, lock};
use tokio::sync::Mutex;

use crate::os;

const FREEZE: libc::Ioctl = 0xC004_5877;
const THAW: libc::Ioctl = 0xC004_5878;

/// An overlay's upper directory, which receives or once received the writes to one part of the root.
#[derive(Clone)]
pub(crate) struct Upper {
    /// Where the overlay is mounted.
    pub(crate) place: PathBuf,
    /// The directory's path from the root of the disk.
    pub(crate) name: String,
}

/// A handle to the mounted disk, which cannot be reached by any path from the sandbox's root.
#[derive(Clone, Default)]
pub(crate) struct Disk {
    root: Arc<Mutex<Option<File>>>,
    uppers: Arc<std::sync::Mutex<Vec<Upper>>>,
    /// A view of each image that this start has added over the root.
    new_layers: Arc<OnceLock<Vec<OwnedFd>>>,
}

impl Disk {
    pub(crate) async fn set(&self, root: File, uppers: Vec<Upper>, new_layers: Vec<OwnedFd>) {
        let _ = self.new_layers.set(new_layers);
        *self.root.lock().await = Some(root);
        *lock(&self.uppers) = uppers;
    }

    pub(crate) fn add_upper(&self, upper: Upper) {
        lock(&self.uppers).push(upper);
    }

    pub(crate) fn uppers(&self) -> Vec<Upper> {
        lock(&self.uppers).clone()
    }

    pub(crate) fn new_layers(&self) -> Vec<PathBuf> {
        self.new_layers.get().into_iter().flatten().map(|view| os::path_of(view).join(".")).collect()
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

    /// Wipes the journal, which holds the names of deleted files, and freezes the disk. Returns its free ranges.
    pub(crate) async fn scrub(&self) -> io::Result<Vec<Range<u64>>> {
        const CHECKPOINT: libc::Ioctl = 0x4004_662B;
        const ZERO_OUT: u32 = 2;
        let disk = self.root.clone().lock_owned().await;
        blocking(move || {
            let root = disk.as_ref().ok_or(io::ErrorKind::NotFound)?;
            rustix::fs::syncfs(root)?;
            // SAFETY: the request reads one `u32`, which outlives the call.
            os::check(unsafe { libc::ioctl(root.as_raw_fd(), CHECKPOINT, &ZERO_OUT) })?;
            control(root, FREEZE).and_then(|()| free_ranges(root))
        })
        .await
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

fn free_ranges(root: &File) -> io::Result<Vec<Range<u64>>> {
    /// `fsmap`
    #[derive(Clone, Copy, Default)]
    #[repr(C)]
    struct Extent {
        device: u32,
        flags: u32,
        start: u64,
        owner: u64,
        offset: u64,
        length: u64,
        reserved: [u64; 3],
    }
    /// `fsmap_head`, which asks for the extents between two keys.
    #[repr(C)]
    struct Query {
        flags: [u32; 2],
        capacity: u32,
        count: u32,
        reserved: [u64; 6],
        keys: [Extent; 2],
        extents: [Extent; CAPACITY as usize],
    }
    const CAPACITY: u32 = 256;
    const GET_MAP: libc::Ioctl = 0xC0C0_583B;
    const HAS_SPECIAL_OWNER: u32 = 0x10;
    const IS_LAST: u32 = 0x20;
    const FREE: u64 = 1;

    let (any, none) = (u64::MAX, Extent::default());
    let last = Extent { device: u32::MAX, flags: u32::MAX, start: any, owner: any, offset: any, ..none };
    let mut query = Query {
        flags: [0; 2],
        capacity: CAPACITY,
        count: 0,
        reserved: [0; 6],
        keys: [none, last],
        extents: [none; _],
    };
    let mut free = Vec::new();
    loop {
        // SAFETY: the request takes an `fsmap_head` that is followed by room for `capacity` extents.
        os::check(unsafe { libc::ioctl(root.as_raw_fd(), GET_MAP, &raw mut query) })?;
        let found @ [.., last] = &query.extents[..query.count as usize] else { return Ok(free) };
        let are_free = found.iter().filter(|it| it.flags & HAS_SPECIAL_OWNER != 0 && it.owner == FREE);
        free.extend(are_free.map(|it| it.start..it.start + it.length));
        if last.flags & IS_LAST != 0 {
            return Ok(free);
        }
        query.keys[0] = *last;
    }
}
