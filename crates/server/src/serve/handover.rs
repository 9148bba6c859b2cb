//! How the worker that serves passes the listening socket to its successor. The port never closes, so no client is refused.
//!
//! The successor connects and gets the socket and a [`Greeting`]. When it has done all the preparation that can
//! fail, it reports its [`Readiness`]. The old worker then stops taking work, and closes the connection to say so.
//!
//! The two may be of different versions, so a new field needs a default.

use std::io::{self, BufRead, BufReader, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::net::TcpListener;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use aenv_types::Id;
use anyhow::{Context, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncBufReadExt;

/// How long a successor waits for each of the old worker's two replies.
const REPLY_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Greeting {
    /// The setting that the socket was bound for.
    pub(super) listen: String,
    /// To a cluster, the two workers are one run of one node.
    pub(super) run: Id,
    pub(super) is_draining: bool,
}

#[derive(Serialize, Deserialize)]
enum Readiness {
    Ready,
    Failed(String),
}

/// The worker that serves, as its successor sees it. Its calls block.
pub(super) struct Predecessor {
    stream: UnixStream,
    pub(super) greeting: Greeting,
}

impl Predecessor {
    /// Connects to the worker that serves, and receives its listening socket. Returns `None` on a fresh start.
    pub(super) fn find(socket: &Path) -> Result<Option<(Self, TcpListener)>> {
        let Ok(stream) = aenv_host::connect_blocking(socket) else { return Ok(None) };
        stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(&stream, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)
            .context("the running server does not answer")?;
        let listener = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        let listener = listener.context("the running server is stopping")?;
        let mut line = String::new();
        BufReader::new(&stream).read_line(&mut line)?;
        Ok(Some((Self { stream, greeting: serde_json::from_str(&line)? }, listener.into())))
    }

    /// Tells the old worker to stop taking work, and returns once it has stopped or died.
    pub(super) fn take_over(mut self) {
        let _ = self.send(&Readiness::Ready).and_then(|()| self.stream.read(&mut [0]));
    }

    /// Reports a failed start. The old worker logs the reason, because this one may not have learnt the log's format.
    pub(super) fn report_failure(mut self, error: &anyhow::Error) -> io::Result<()> {
        self.send(&Readiness::Failed(format!("{error:#}")))
    }

    fn send(&mut self, readiness: &Readiness) -> io::Result<()> {
        self.stream.write_all((serde_json::to_string(readiness)? + "\n").as_bytes())
    }
}

/// Returns once a successor is ready. That one waits until the returned connection is dropped.
pub(super) async fn wait_for_successor(
    socket: tokio::net::UnixListener,
    listener: TcpListener,
    greeting: impl Fn() -> Greeting,
    after_failure: impl Fn(),
) -> impl Sized {
    loop {
        let Ok((stream, _)) = socket.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let mut stream = tokio::io::BufReader::new(stream);
        let readiness = async {
            greet(stream.get_ref().as_fd(), listener.as_fd(), &greeting())?;
            let mut line = String::new();
            stream.read_line(&mut line).await?;
            serde_json::from_str(&line).context("the new process ended before it was ready")
        };
        match readiness.await {
            Ok(Readiness::Ready) => return stream,
            Ok(Readiness::Failed(reason)) => tracing::error!("not reloading: {reason}"),
            Err(error) => tracing::error!("not reloading: {error}"),
        }
        after_failure();
    }
}

/// The message is far smaller than a new socket's buffer, so it goes out whole.
fn greet(stream: BorrowedFd<'_>, listener: BorrowedFd<'_>, greeting: &Greeting) -> Result<()> {
    let descriptors = [listener];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    // The first byte only carries the descriptor.
    let message = format!(" {}\n", serde_json::to_string(greeting)?);
    sendmsg(stream, &[IoSlice::new(message.as_bytes())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}
