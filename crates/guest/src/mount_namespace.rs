//! Lets the agent work on files as a service sees them, so that no link in the service's root leads out of it.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use aenv_sync::blocking;
use rustix::fs::{Mode, OFlags};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};
use rustix::thread::{self, UnshareFlags};
use tokio::runtime::Handle;

use crate::{os, overlay};

/// The default is the agent's own.
#[derive(Clone, Default)]
pub(crate) struct MountNamespace(Option<Arc<OwnedFd>>);

impl MountNamespace {
    /// A namespace that has nothing but the detached mount `root`.
    pub(crate) fn with_root(root: &OwnedFd) -> io::Result<Self> {
        Self::default().copy(|| {
            mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
            overlay::attach(root, "/")?;
            rustix::process::fchdir(root)?;
            rustix::process::pivot_root(".", ".")?;
            Ok(mount::unmount(".", UnmountFlags::DETACH)?)
        })
    }

    /// A copy in which only terminals can be opened. A service may make a node for the raw disk, and no control group
    /// would keep the agent from reading it.
    pub(crate) fn without_devices(&self) -> io::Result<Self> {
        self.copy(|| {
            mount::mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
            allow_devices(&File::open("/")?, false)?;
            allow_devices(&File::open("/dev/pts")?, true)
        })
    }

    fn copy(&self, change: impl FnOnce() -> io::Result<()> + Send) -> io::Result<Self> {
        let processes = File::open("/proc")?;
        on_own_thread(|| {
            self.join()?;
            // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
            unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS) }?;
            let copy = rustix::fs::openat(&processes, "thread-self/ns/mnt", OFlags::CLOEXEC, Mode::empty())?;
            change().map(|()| Self(Some(copy.into())))
        })
    }

    /// Runs `work` inside, and waits for it. Paths that start with `/proc/self` may not work there.
    pub(crate) fn enter<T: Send, E: From<io::Error> + Send>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send,
    ) -> Result<T, E> {
        match self.0 {
            Some(_) => on_own_thread(|| self.join().map_err(E::from).and_then(|()| work())),
            None => work(),
        }
    }

    /// Like [`Self::enter`], for work that may block.
    pub(crate) async fn blocking<T: Send + 'static, E: From<io::Error> + Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> Result<T, E> {
        let this = self.clone();
        blocking(move || this.enter(work)).await
    }

    /// Moves the calling thread in. It must share its root directory with no other. This only makes a system call.
    pub(crate) fn join(&self) -> io::Result<()> {
        Ok(self
            .0
            .iter()
            .try_for_each(|namespace| thread::move_into_link_name_space(namespace.as_fd(), None))?)
    }
}

/// Runs `work` on a thread that has a root and a working directory of its own, and waits for it.
pub(crate) fn on_own_thread<T: Send, E: From<io::Error> + Send>(
    work: impl FnOnce() -> Result<T, E> + Send,
) -> Result<T, E> {
    let runtime = Handle::try_current();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            let _context = runtime.as_ref().map(Handle::enter);
            // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
            unsafe { thread::unshare_unsafe(UnshareFlags::FS) }.map_err(io::Error::from)?;
            work()
        })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// This holds for the mount `tree` and all that are under it.
pub(crate) fn allow_devices(tree: &impl std::os::fd::AsRawFd, is_allowed: bool) -> io::Result<()> {
    const NO_DEVICES: u64 = 4;
    // A `mount_attr` starts with the flags to set and those to clear.
    let change: [u64; 4] = if is_allowed { [0, NO_DEVICES, 0, 0] } else { [NO_DEVICES, 0, 0, 0] };
    let flags = libc::AT_EMPTY_PATH | libc::AT_RECURSIVE;
    // SAFETY: the call only reads the path and the structure, which both outlive it.
    os::check(unsafe {
        libc::syscall(
            libc::SYS_mount_setattr,
            tree.as_raw_fd(),
            c"".as_ptr(),
            flags,
            &raw const change,
            size_of_val(&change),
        )
    })
}
