//! The FD holder: a process that only holds the FUSE connection open, so that the mount outlives the storage daemon.
//!
//! It sends the connection's descriptor to whoever connects, and exits when a caller writes a byte.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};

use crate::lock;

pub(crate) fn socket_in(directory: &Path) -> PathBuf {
    directory.join("keeper")
}

/// The FD holder's main function. The FUSE connection is its standard input.
pub fn hold_connection(directory: &Path) -> io::Result<()> {
    let stdin = io::stdin();
    let connection = [stdin.as_fd()];
    let listener = aenv_host::listen(&socket_in(directory))?;
    loop {
        let Ok((mut caller, _)) = listener.accept() else { continue };
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&connection));
        let sent = rustix::net::sendmsg(&caller, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL);
        if sent.is_ok() && caller.read_exact(&mut [0]).is_ok() {
            // The daemon exits once `caller` closes. If this still listened then, it would get a successor.
            drop(listener);
            return Ok(());
        }
    }
}

/// The daemon's handle on its FD holder.
#[derive(Clone, Default)]
pub(crate) struct FdHolder(Arc<Mutex<State>>);

#[derive(Default)]
struct State {
    stream: Option<Arc<UnixStream>>,
    is_dismissed: bool,
}

impl FdHolder {
    /// Receives the FUSE connection from the FD holder in `directory`, if one is running.
    pub(crate) fn inherit(&self, directory: &Path) -> Option<OwnedFd> {
        let stream = aenv_host::connect_blocking(&socket_in(directory)).ok()?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = RecvAncillaryBuffer::new(&mut space);
        rustix::net::recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut rights, RecvFlags::CMSG_CLOEXEC)
            .ok()?;
        let Some(RecvAncillaryMessage::ScmRights(mut descriptors)) = rights.drain().next() else {
            return None;
        };
        lock(&self.0).stream = Some(Arc::new(stream));
        descriptors.next()
    }

    /// Returns once an FD holder runs, and starts another whenever it dies. `command` must call [`hold_connection`].
    pub(crate) fn maintain(
        &self,
        directory: &Path,
        mut command: Command,
        connection: OwnedFd,
    ) -> io::Result<()> {
        command.stdin(connection).stdout(Stdio::null());
        let holder = self.clone();
        let directory = directory.to_owned();
        if lock(&self.0).stream.is_none() {
            holder.start(&directory, &mut command)?;
        }
        let replace = move || {
            while holder.wait_for_death() {
                if let Err(error) = holder.start(&directory, &mut command) {
                    tracing::error!("cannot start an FD holder: {error}");
                    std::thread::sleep(Duration::from_secs(10));
                }
            }
        };
        std::thread::Builder::new().name("fd-holder".into()).spawn(replace).map(drop)
    }

    /// Tells the FD holder to exit, and waits until it has stopped listening.
    pub(crate) fn dismiss(&self) {
        let mut state = lock(&self.0);
        state.is_dismissed = true;
        if let Some(mut stream) = state.stream.as_deref() {
            let _ = stream.write_all(&[0]).and_then(|()| stream.read(&mut [0]));
        }
    }

    /// Blocks until the FD holder has exited. Returns whether it should be replaced.
    fn wait_for_death(&self) -> bool {
        let stream = lock(&self.0).stream.clone();
        let _ = stream.as_deref().map(|mut stream| stream.read(&mut [0]));
        !lock(&self.0).is_dismissed
    }

    fn start(&self, directory: &Path, command: &mut Command) -> io::Result<()> {
        let mut child = command.spawn()?;
        while self.inherit(directory).is_none() {
            if let Some(status) = child.try_wait()? {
                return Err(io::Error::other(format!("the FD holder ended with {status}")));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::spawn(move || child.wait());
        Ok(())
    }
}
