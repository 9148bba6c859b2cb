//! Locks between the processes that serve one home. After a reload there are several, until the old ones have finished
//! their requests. Each lock is one byte of a file, so the kernel frees it when its process dies.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_sync::lock;
use aenv_types::{Id, SandboxId, VmId};
use libc::{c_int, c_short};

const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// What a lock stands for. Processes of two versions meet, so the names in [`Self::offset`] never change.
#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// The right to act on a sandbox.
    Sandbox(&'a SandboxId),
    /// A process looks after this VM.
    Vm(&'a VmId),
    /// A kill waits for the sandbox's lock.
    Kill(&'a SandboxId),
    /// An old process still has calls open to the guest in the network namespace of this number.
    Calls(u32),
    /// A network namespace, by its number, has a guest or waits for one to come back.
    Link(u32),
    /// A start waits for memory, which only the process that serves can make room for.
    Memory,
    /// A request with an idempotency key is under way.
    Request(&'a Id),
}

impl Subject<'_> {
    fn offset(self) -> i64 {
        let (kind, name) = match self {
            Self::Sandbox(id) => ("machine", id.to_string()),
            Self::Vm(id) => ("vm", id.to_string()),
            Self::Kill(id) => ("kill", id.to_string()),
            Self::Calls(number) => ("calls", number.to_string()),
            Self::Link(number) => ("link", number.to_string()),
            Self::Memory => ("memory", String::new()),
            Self::Request(id) => ("request", id.to_string()),
        };
        let hash = Id::derived(&[kind.as_bytes(), name.as_bytes()]);
        i64::from_str_radix(&hash.as_str()[..15], 16).expect("a derived ID is hexadecimal")
    }

    /// These locks only announce something, so any number of processes may hold one.
    fn is_shared(self) -> bool {
        matches!(self, Self::Kill(_) | Self::Calls(_) | Self::Link(_) | Self::Memory)
    }
}

/// A process must open the file only once, because closing any descriptor of it frees all of the process's locks.
pub struct Locks {
    file: File,
    /// The kernel does not tell a process's holders apart, so they are counted here.
    holders: Mutex<HashMap<i64, usize>>,
}

/// It keeps other processes out, and not other tasks of this one.
pub struct Lock {
    locks: Arc<Locks>,
    offset: i64,
}

impl Locks {
    pub fn open(path: &Path) -> io::Result<Arc<Self>> {
        let file = File::options().read(true).write(true).create(true).truncate(false).open(path)?;
        Ok(Arc::new(Self { file, holders: Mutex::default() }))
    }

    /// Fails if another process has it.
    pub(crate) fn try_lock(self: &Arc<Self>, subject: Subject<'_>) -> io::Result<Lock> {
        let offset = subject.offset();
        let mut holders = lock(&self.holders);
        self.control(libc::F_SETLK, if subject.is_shared() { libc::F_RDLCK } else { libc::F_WRLCK }, offset)?;
        *holders.entry(offset).or_default() += 1;
        Ok(Lock { locks: self.clone(), offset })
    }

    pub async fn lock(self: &Arc<Self>, subject: Subject<'_>) -> Lock {
        loop {
            match self.try_lock(subject) {
                Ok(lock) => return lock,
                Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
            }
        }
    }

    pub fn is_held_elsewhere(&self, subject: Subject<'_>) -> bool {
        self.control(libc::F_GETLK, libc::F_WRLCK, subject.offset()).is_ok_and(|kind| kind != libc::F_UNLCK)
    }

    pub fn is_held(&self, subject: Subject<'_>) -> bool {
        lock(&self.holders).contains_key(&subject.offset()) || self.is_held_elsewhere(subject)
    }

    /// Returns the kind of lock that the kernel has left in its answer.
    fn control(&self, command: c_int, kind: c_int, offset: i64) -> io::Result<c_int> {
        let l_type = c_short::try_from(kind).map_err(io::Error::other)?;
        let mut range = libc::flock { l_type, l_whence: 0, l_start: offset, l_len: 1, l_pid: 0 };
        // SAFETY: both commands take a `flock`, and this one outlives the call.
        match unsafe { libc::fcntl(self.file.as_raw_fd(), command, &raw mut range) } {
            -1 => Err(io::Error::last_os_error()),
            _ => Ok(range.l_type.into()),
        }
    }
}

#[cfg(test)]
impl Locks {
    pub(crate) fn temporary() -> Arc<Self> {
        Arc::new(Self { file: tempfile::tempfile().unwrap(), holders: Mutex::default() })
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        let mut holders = lock(&self.locks.holders);
        if *holders.entry(self.offset).and_modify(|count| *count -= 1).or_default() == 0 {
            holders.remove(&self.offset);
            let _ = self.locks.control(libc::F_SETLK, libc::F_UNLCK, self.offset);
        }
    }
}
