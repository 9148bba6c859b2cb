//! Exports as files in one flat FUSE directory, each named by its inode number.
//!
//! The daemon must never open these files, because it would wait for itself.

mod abi;
mod buffer;
mod files;
mod readers;

use std::ffi::CString;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use rustix::mount::{MountFlags, UnmountFlags};
use rustix::time::{ClockId, clock_gettime};

use self::abi::{Channel, Operation, Reply, Request};
use self::files::{File, Files};
use self::readers::Readers;
use crate::content::Content;
use crate::lock;
use crate::workers::Workers;

/// A mount lives while any process holds its connection.
pub(crate) struct Mount {
    path: PathBuf,
    files: Arc<Files>,
    next_inode: AtomicU64,
    /// Whether the kernel can resend unanswered requests, which a successor needs to take the mount over.
    can_resend: bool,
}

impl Mount {
    pub(crate) fn new(path: &Path, workers: Arc<Workers>) -> io::Result<Self> {
        // A daemon that was killed leaves its mount behind.
        unmount(path);
        std::fs::create_dir_all(path)?;
        let (channel, can_resend) = mount(path)
            .map_err(|error| io::Error::other(format!("cannot mount FUSE (see `aenv doctor`): {error}")))?;
        Ok(Self::of(path, channel, can_resend, workers))
    }

    pub(crate) fn take_over(path: &Path, connection: OwnedFd, workers: Arc<Workers>) -> io::Result<Self> {
        let channel = Channel(connection.into());
        channel.resend()?;
        Ok(Self::of(path, channel, true, workers))
    }

    fn of(path: &Path, channel: Channel, can_resend: bool, workers: Arc<Workers>) -> Self {
        // The kernel remembers inode numbers. They count up from the clock, so that a successor reuses none.
        let now = clock_gettime(ClockId::Boottime);
        let next_inode =
            AtomicU64::new(now.tv_sec.unsigned_abs() * 1_000_000_000 + now.tv_nsec.unsigned_abs());
        let files = Files { channel: Arc::new(channel), by_inode: Default::default(), workers };
        Self { path: path.into(), files: Arc::new(files), next_inode, can_resend }
    }

    pub(crate) fn workers(&self) -> &Workers {
        &self.files.workers
    }

    /// A copy of the connection for the FD holder, unless no successor could use it.
    pub(crate) fn connection_for_successor(&self) -> io::Result<Option<OwnedFd>> {
        self.can_resend.then(|| self.files.channel.0.try_clone().map(OwnedFd::from)).transpose()
    }

    /// A previous daemon's files must be exported again before this is called.
    pub(crate) fn start_answering(&self) {
        Readers::start(self.files.clone());
    }

    /// If `inode` is given, the file replaces the one that a previous daemon exported under that number.
    pub(crate) fn export(&self, content: Content, size: u64, inode: Option<u64>) -> Exported {
        let inode = inode.unwrap_or_else(|| self.next_inode.fetch_add(1, Ordering::Relaxed));
        lock(&self.files.by_inode).insert(inode, File { content, size });
        Exported { inode, path: self.path.join(inode.to_string()), files: self.files.clone() }
    }

    pub(crate) fn unmount(&self) {
        unmount(&self.path);
    }
}

/// Mounts a new connection at `path`. Also returns whether the kernel can resend unanswered requests.
fn mount(path: &Path) -> io::Result<(Channel, bool)> {
    let channel = Channel(std::fs::File::options().read(true).write(true).open("/dev/fuse")?);
    let options = format!("fd={},rootmode=40000,user_id=0,group_id=0,allow_other", channel.0.as_raw_fd());
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC | MountFlags::NOATIME;
    rustix::mount::mount("aenv", path, "fuse", flags, &*CString::new(options)?)?;

    let mut buffer = vec![0; abi::BUFFER_SIZE];
    let length = (&channel.0).read(&mut buffer)?;
    let Some(Request { number, operation: Operation::Init { read_ahead, can_resend }, .. }) =
        Request::parse(&buffer[..length])
    else {
        return Err(io::Error::other("the kernel did not greet"));
    };
    channel.answer(number, Ok(&Reply::init(read_ahead).0));
    Ok((channel, can_resend))
}

/// Detaching succeeds even while something has a file open.
fn unmount(path: &Path) {
    let _ = rustix::mount::unmount(path, UnmountFlags::DETACH);
}

/// Removes its file when dropped.
pub(crate) struct Exported {
    pub(crate) inode: u64,
    pub(crate) path: PathBuf,
    files: Arc<Files>,
}

impl Drop for Exported {
    fn drop(&mut self) {
        lock(&self.files.by_inode).remove(&self.inode);
        // This runs in the background, because it waits for lookups, and during a takeover nobody answers them yet.
        let channel = self.files.channel.clone();
        let name = self.inode.to_string();
        self.files.workers.in_background(move || channel.invalidate(&name));
    }
}
