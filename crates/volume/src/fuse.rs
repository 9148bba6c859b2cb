//! Exports as files in one flat FUSE directory, each named by its inode number.
//!
//! This process must never open them: it would wait on itself.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use fuser::{
    BackgroundSession, BsdFileFlags, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags,
    Generation, INodeNo, KernelConfig, LockOwner, MountOption, Notifier, OpenFlags, ReplyAttr, ReplyData,
    ReplyEmpty, ReplyEntry, ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use rustix::mount::UnmountFlags;

use crate::content::Content;
use crate::lock;
use crate::workers::Workers;

/// Nothing about a file ever changes, and no name is used twice.
const FOREVER: Duration = Duration::from_secs(1 << 30);

#[derive(Clone)]
struct File {
    content: Content,
    size: u64,
}

#[derive(Clone)]
struct Table {
    files: Arc<Mutex<HashMap<INodeNo, File>>>,
    workers: Arc<Workers>,
    /// For reads. Threads take turns, so a buffer of each one's own would never be in the CPU's cache.
    buffers: Arc<Mutex<Vec<Vec<u8>>>>,
}

/// Unmounts when dropped.
pub(crate) struct Mount {
    path: PathBuf,
    table: Table,
    session: BackgroundSession,
}

impl Mount {
    pub(crate) fn new(path: &Path, workers: Arc<Workers>) -> io::Result<Self> {
        // A killed server leaves its mount.
        let _ = rustix::mount::unmount(path, UnmountFlags::DETACH);
        std::fs::create_dir_all(path)?;
        let mut config = Config::default();
        config.mount_options = vec![MountOption::FSName("aenv".into()), MountOption::NoAtime];
        // Many, because each waits for the host's disk.
        config.n_threads = Some(64);
        let table = Table { files: Arc::default(), workers, buffers: Arc::default() };
        let session = fuser::spawn_mount(table.clone(), path, &config)
            .map_err(|error| io::Error::other(format!("cannot mount FUSE (see `aenv doctor`): {error}")))?;
        Ok(Self { path: path.into(), table, session })
    }

    pub(crate) fn directory(&self) -> Directory {
        let (path, table, notifier) = (self.path.clone(), self.table.clone(), self.session.notifier());
        Directory { path, table, notifier, next_inode: AtomicU64::new(INodeNo::ROOT.0 + 1) }
    }
}

impl Drop for Mount {
    fn drop(&mut self) {
        // Detaching succeeds even while something has a file open.
        let _ = rustix::mount::unmount(&self.path, UnmountFlags::DETACH);
    }
}

pub(crate) struct Directory {
    path: PathBuf,
    table: Table,
    notifier: Notifier,
    next_inode: AtomicU64,
}

impl Directory {
    pub(crate) fn export(&self, content: Content, size: u64) -> Exported {
        let inode = INodeNo(self.next_inode.fetch_add(1, Ordering::Relaxed));
        lock(&self.table.files).insert(inode, File { content, size });
        let path = self.path.join(inode.0.to_string());
        Exported { inode, path, table: self.table.clone(), notifier: self.notifier.clone() }
    }
}

/// Removes its file when dropped.
pub(crate) struct Exported {
    inode: INodeNo,
    path: PathBuf,
    table: Table,
    notifier: Notifier,
}

impl Exported {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for Exported {
    fn drop(&mut self) {
        lock(&self.table.files).remove(&self.inode);
        // Frees the file's page cache. It fails only if the kernel never knew the name.
        let _ = self.notifier.inval_entry(INodeNo::ROOT, self.inode.0.to_string().as_ref());
    }
}

impl Table {
    fn file(&self, inode: INodeNo) -> Result<File, Errno> {
        lock(&self.files).get(&inode).cloned().ok_or(Errno::ENOENT)
    }

    fn attributes(&self, inode: INodeNo) -> Result<FileAttr, Errno> {
        let (kind, perm, size) = match inode {
            INodeNo::ROOT => (FileType::Directory, 0o700, 0),
            _ => (FileType::RegularFile, 0o600, self.file(inode)?.size),
        };
        Ok(FileAttr {
            ino: inode,
            size,
            blocks: 0,
            atime: UNIX_EPOCH,
            mtime: UNIX_EPOCH,
            ctime: UNIX_EPOCH,
            crtime: UNIX_EPOCH,
            kind,
            perm,
            nlink: 1,
            uid: 0,
            gid: 0,
            rdev: 0,
            flags: 0,
            blksize: 4096,
        })
    }
}

impl Filesystem for Table {
    /// The kernel's read-ahead counts as background, and by default a few stalled reads would hold up every file's.
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        config.set_max_background(u16::MAX).map(drop).map_err(|_| io::ErrorKind::InvalidInput.into())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let inode = name.to_str().and_then(|name| name.parse().ok()).map(INodeNo);
        match inode.filter(|inode| *inode != INodeNo::ROOT).map(|inode| self.attributes(inode)) {
            Some(Ok(attributes)) => reply.entry(&FOREVER, &attributes, Generation(0)),
            _ => reply.error(Errno::ENOENT),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        match self.attributes(inode) {
            Ok(attributes) => reply.attr(&FOREVER, &attributes),
            Err(error) => reply.error(error),
        }
    }

    /// Changes nothing. Firecracker sets a snapshot file's length to what it already is.
    fn setattr(
        &self,
        request: &Request,
        inode: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        _size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        handle: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _flags: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        self.getattr(request, inode, handle, reply);
    }

    fn open(&self, _: &Request, inode: INodeNo, _: OpenFlags, _: bool, reply: ReplyOpen) {
        let caching = match self.file(inode).map(|file| file.content) {
            // Without this, each open would drop the pages that running VMs have mapped.
            Ok(Content::Memory(_)) => FopenFlags::FOPEN_KEEP_CACHE,
            // The layers' own files are cached already, and a write must arrive before it is acknowledged.
            Ok(_) => FopenFlags::FOPEN_DIRECT_IO,
            Err(error) => return reply.error(error),
        };
        reply.opened(FileHandle(0), caching | FopenFlags::FOPEN_NOFLUSH);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        length: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let Ok(File { content, size }) = self.file(inode) else { return reply.error(Errno::ENOENT) };
        let left = u32::try_from(size.saturating_sub(offset)).unwrap_or(u32::MAX);
        let (length, mut buffer) = (length.min(left) as usize, lock(&self.buffers).pop().unwrap_or_default());
        buffer.resize(length.max(buffer.len()), 0);
        if content.read_at_once(&mut buffer[..length], offset) {
            reply.data(&buffer[..length]);
        } else {
            self.workers.read(content, length, offset, |outcome| match outcome {
                Ok(bytes) => reply.data(&bytes),
                Err(error) => reply.error(error.into()),
            });
        }
        lock(&self.buffers).push(buffer);
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let Ok(File { content, .. }) = self.file(inode) else { return reply.error(Errno::ENOENT) };
        let length = u32::try_from(data.len()).expect("FUSE states lengths in 32 bits");
        if content.write_at_once(data, offset) {
            return reply.written(length);
        }
        self.workers.write(content, data.to_vec(), offset, move |outcome| match outcome {
            Ok(()) => reply.written(length),
            Err(error) => reply.error(error.into()),
        });
    }

    fn flush(&self, _: &Request, _: INodeNo, _: FileHandle, _: LockOwner, reply: ReplyEmpty) {
        reply.ok();
    }

    /// Every answered write has reached its draft already, and a draft has no use after the host goes down.
    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        reply.ok();
    }

    /// QEMU's balloon punches holes in a memory file even through a private mapping, and frees nothing if that
    /// fails. Other VMs share the file, so the punch is acknowledged and ignored.
    fn fallocate(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        _: u64,
        _: u64,
        _: i32,
        reply: ReplyEmpty,
    ) {
        match self.file(inode).map(|file| file.content) {
            Ok(Content::Memory(_)) => reply.ok(),
            _ => reply.error(Errno::EOPNOTSUPP),
        }
    }
}
