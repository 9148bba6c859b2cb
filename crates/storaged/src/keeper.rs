//! The keeper: a process that only holds the FUSE connection, so that the mount outlives the volume server.
//!
//! It hands the connection to whoever calls, and exits when a caller says anything.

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

/// The keeper's whole life. The connection is its standard input.
pub fn keep(directory: &Path) -> io::Result<()> {
    let stdin = io::stdin();
    let connection = [stdin.as_fd()];
    for mut caller in aenv_host::listen(&socket_in(directory))?.incoming().flatten() {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut rights = SendAncillaryBuffer::new(&mut space);
        rights.push(SendAncillaryMessage::ScmRights(&connection));
        let sent = rustix::net::sendmsg(&caller, &[IoSlice::new(&[0])], &mut rights, SendFlags::NOSIGNAL);
        if sent.is_ok() && caller.read_exact(&mut [0]).is_ok() {
            break;
        }
    }
    Ok(())
}

/// The volume server's line to its keeper.
#[derive(Clone, Default)]
pub(crate) struct Keeper(Arc<Mutex<Line>>);

#[derive(Default)]
struct Line {
    stream: Option<Arc<UnixStream>>,
    is_dismissed: bool,
}

impl Keeper {
    /// The connection that a keeper in `directory` holds, if there is one.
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

    /// Returns once there is a keeper, and starts another whenever it dies. `command` must call [`keep`].
    pub(crate) fn maintain(
        &self,
        directory: &Path,
        mut command: Command,
        connection: OwnedFd,
    ) -> io::Result<()> {
        command.stdin(connection).stdout(Stdio::null());
        let (keeper, directory) = (self.clone(), directory.to_owned());
        if lock(&self.0).stream.is_none() {
            keeper.start(&directory, &mut command)?;
        }
        let replace = move || {
            while keeper.wait_for_death() {
                if let Err(error) = keeper.start(&directory, &mut command) {
                    tracing::error!("cannot start a keeper: {error}");
                    std::thread::sleep(Duration::from_secs(10));
                }
            }
        };
        std::thread::Builder::new().name("keeper".into()).spawn(replace).map(drop)
    }

    /// Returns once it is gone.
    pub(crate) fn dismiss(&self) {
        let mut line = lock(&self.0);
        line.is_dismissed = true;
        if let Some(mut stream) = line.stream.as_deref() {
            let _ = stream.write_all(&[0]).and_then(|()| stream.read(&mut [0]));
        }
    }

    /// Says whether another is wanted.
    fn wait_for_death(&self) -> bool {
        let stream = lock(&self.0).stream.clone();
        let _ = stream.as_deref().map(|mut stream| stream.read(&mut [0]));
        !lock(&self.0).is_dismissed
    }

    fn start(&self, directory: &Path, command: &mut Command) -> io::Result<()> {
        let mut child = command.spawn()?;
        while self.inherit(directory).is_none() {
            if let Some(status) = child.try_wait()? {
                return Err(io::Error::other(format!("the keeper ended with {status}")));
            }
            std::thread::sleep(Duration::from_millis(1));
        }
        std::thread::spawn(move || child.wait());
        Ok(())
    }
}
