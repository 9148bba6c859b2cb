//! The connections that attach and exec take over, and the execs whose output did not all arrive.

use std::collections::VecDeque;
use std::io;
use std::sync::Mutex;
use std::time::Duration;

use aenv_guest_protocol::frames::{self, FAILURE};
use aenv_sync::lock;
use anyhow::{Context, Result, anyhow};
use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use http_body_util::BodyDataStream;
use hyper::header::CONTENT_TYPE;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use reqwest::{Body, StatusCode};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, copy, sink, split};
use tokio::net::UnixStream;
use tokio::net::unix::WriteHalf;
use tokio::time::{sleep, timeout};
use tokio_util::io::{ReaderStream, StreamReader};
use tokio_util::task::AbortOnDropHandle;

use super::engine::Response;

const MAX_BROKEN_EXECS: usize = 4096;
const MAX_READ_AHEAD: usize = 256 << 20;
const LINGER: Duration = Duration::from_secs(10);

/// The latest execs whose output or files did not all arrive, each with the reason.
#[derive(Default)]
pub(super) struct BrokenExecs(Mutex<VecDeque<(String, String)>>);

impl BrokenExecs {
    pub(super) fn add(&self, exec: String, error: &anyhow::Error) {
        let mut execs = lock(&self.0);
        execs.truncate(MAX_BROKEN_EXECS);
        execs.push_front((exec, format!("{error:#}")));
    }

    /// A client asks for the exit code when the output ends, and must not get one for such an exec.
    pub(super) fn check(&self, exec: &str) -> Result<()> {
        match lock(&self.0).iter().find(|(id, _)| id == exec) {
            Some((_, reason)) => Err(anyhow!("the exec has no result: {reason}")),
            None => Ok(()),
        }
    }
}

/// Reads a log before the client does, because docker-py removes the container first.
pub(super) fn read_ahead(reply: reqwest::Response) -> Response {
    Response::from(reply).map(|body| {
        let (mut writer, reader) = tokio::io::duplex(MAX_READ_AHEAD);
        let mut body = StreamReader::new(BodyDataStream::new(body).map_err(io::Error::other));
        let reading = AbortOnDropHandle::new(tokio::spawn(async move { copy(&mut body, &mut writer).await }));
        let outcome = stream::once(async { reading.await?.map(|_| Bytes::new()) });
        Body::wrap_stream(ReaderStream::with_capacity(reader, 64 << 10).chain(outcome))
    })
}

/// Like [`pass_on`], for output that comes as a reply's body.
pub(super) fn then<F: Future<Output = Result<()>> + Send + 'static>(
    reply: reqwest::Response,
    at_end: impl FnOnce(Result<()>) -> F + Send + 'static,
) -> Response {
    Response::from(reply).map(|body| {
        Body::wrap_stream(stream::unfold(Some((BodyDataStream::new(body), at_end)), async |state| {
            let (mut chunks, at_end) = state?;
            Some(match chunks.try_next().await {
                Ok(Some(chunk)) => (Ok(chunk), Some((chunks, at_end))),
                end => (at_end(end.map(drop).map_err(Into::into)).await.map(|()| Bytes::new()), None),
            })
        }))
    })
}

/// Passes the server's reply on. If that takes the connection over, `at_end` runs before the client sees the output end.
/// It is given how the output ended, and may add a failure of its own.
pub(super) fn pass_on<F: Future<Output = Result<()>> + Send>(
    client: OnUpgrade,
    reply: reqwest::Response,
    at_end: impl FnOnce(Result<()>) -> F + Send + 'static,
) -> Response {
    if reply.status() != StatusCode::SWITCHING_PROTOCOLS {
        return reply.into();
    }
    let mut head = Response::new(Body::default());
    *head.status_mut() = reply.status();
    *head.headers_mut() = reply.headers().clone();
    let has_frames = reply
        .headers()
        .get(CONTENT_TYPE)
        .is_some_and(|kind| kind.as_bytes().ends_with(b"multiplexed-stream"));
    tokio::spawn(async move {
        let (from_server, mut to_server) = split(reply.upgrade().await?);
        let parts = client
            .await?
            .downcast::<TokioIo<UnixStream>>()
            .ok()
            .context("the client is not on the socket")?;
        let mut client = parts.io.into_inner();
        let (from_client, mut to_client) = client.split();
        let mut from_client = parts.read_buf.chain(from_client);
        let input = async {
            let _ = frames::copy_to(&mut from_client, &mut to_server).await;
            std::future::pending().await
        };
        let ending = tokio::select! {
            ending = pass_output(from_server, &mut to_client, has_frames) => ending?,
            never = input => never,
        };
        drop(to_server);
        if let Err(error) = at_end(ending).await {
            let text = format!("{error:#}");
            to_client
                .write_all(&if has_frames { frames::encode(FAILURE, text.as_bytes()) } else { text.into() })
                .await?;
        }
        to_client.shutdown().await?;
        // To close with unread input would reset the connection, and the client could lose the last of the output.
        anyhow::Ok(timeout(LINGER, copy(&mut from_client, &mut sink())).await??)
    });
    head
}

/// The outer error means that the client has hung up, and the inner one that the server's side has broken.
async fn pass_output(
    server: impl AsyncRead + Unpin,
    client: &mut WriteHalf<'_>,
    has_frames: bool,
) -> io::Result<Result<()>> {
    // docker-py reads the reply's head through a buffer that it then drops, with any output that came along.
    let _ = timeout(LINGER, until_read(client.as_ref())).await;
    let mut server = frames::Reader::new(server);
    loop {
        match server.next().await {
            Ok(Some((FAILURE, message))) => return Ok(Err(anyhow!("{}", String::from_utf8_lossy(&message)))),
            Ok(Some((channel, bytes))) => {
                client.write_all(&if has_frames { frames::encode(channel, &bytes) } else { bytes }).await?
            }
            end => return Ok(end.map(drop).context("the connection to the server broke")),
        }
    }
}

/// Returns once the peer has read all that was written to `socket`.
#[cfg(target_os = "linux")]
async fn until_read(socket: &UnixStream) {
    use rustix::ioctl::{Getter, ioctl};
    const SIOCOUTQ: u32 = 0x5411;
    // SAFETY: this request writes one int, which is what the getter has room for.
    while unsafe { ioctl(socket, Getter::<SIOCOUTQ, i32>::new()) }.is_ok_and(|unread| unread > 0) {
        sleep(Duration::from_millis(1)).await;
    }
}

/// Other systems cannot tell, so the peer gets about as long as Docker takes to start a process.
#[cfg(not(target_os = "linux"))]
async fn until_read(_: &UnixStream) {
    sleep(Duration::from_millis(30)).await;
}
