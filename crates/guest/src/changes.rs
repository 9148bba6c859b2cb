//! Waits for inotify's events, and reads them.

use std::ffi::{OsStr, OsString};
use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;

use rustix::fs::inotify::{ReadFlags, Reader};
use tokio::io::unix::AsyncFd;

/// Signals when an inotify descriptor has events to read.
pub(crate) struct Readiness(pub(crate) AsyncFd<OwnedFd>);

impl Readiness {
    pub(crate) fn of(inotify: OwnedFd) -> io::Result<Self> {
        // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
        Ok(Self(unsafe { AsyncFd::register(inotify) }?))
    }

    pub(crate) async fn wait(&self) -> io::Result<()> {
        self.0.readable().await.map(|mut readiness| readiness.clear_ready())
    }
}

/// Empties the kernel's queue. Returns each event's watch descriptor, flags and file name.
pub(crate) fn drain(inotify: impl AsFd) -> Vec<(i32, ReadFlags, Option<OsString>)> {
    let mut buffer = [MaybeUninit::uninit(); 4096];
    let mut reader = Reader::new(inotify, &mut buffer);
    let mut changes = Vec::new();
    while let Ok(change) = reader.next() {
        let name = change.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).to_owned());
        changes.push((change.wd(), change.events(), name));
    }
    changes
}
