//! Joins a process's standard streams to an upgraded connection from the host.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::container::Attach;
use aenv_guest_protocol::frames::{self, END, STDERR, STDOUT};
use aenv_guest_protocol::process::{Blob, Output};
use aenv_guest_protocol::results::Results;
use axum::body::Bytes;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, UPGRADE};
use axum::response::{IntoResponse, Response};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::oneshot;

use crate::process::{Listener, Next, Process, Socket};

/// A process with a reader of its output. The process waits for that reader, so it misses nothing.
pub(super) struct Attached {
    process: Arc<Process>,
    pub(super) output: Reader,
    has_stdout: bool,
    has_stderr: bool,
}

pub(super) struct Reader(Listener);

impl Attached {
    pub(super) fn at(process: &Arc<Process>, offset: u64) -> Self {
        let output = Reader(process.transcript.listen(offset, Socket::default()).0);
        Self { process: process.clone(), output, has_stdout: true, has_stderr: true }
    }

    /// Chooses the channels that are sent to the host.
    pub(super) fn only(self, has_stdout: bool, has_stderr: bool) -> Self {
        Self { has_stdout, has_stderr, ..self }
    }
}

impl Reader {
    /// Returns the next bytes and their channel, until the process has ended.
    pub(super) async fn next(&self) -> Option<(u8, Bytes)> {
        match self.0.next(Duration::MAX).await? {
            Next::Output(Output::Stderr(Blob(bytes))) => Some((STDERR, bytes)),
            Next::Output(Output::Stdout(Blob(bytes)) | Output::Pty(Blob(bytes))) => Some((STDOUT, bytes)),
            Next::Ending(_) => None,
        }
    }
}

/// If there turns out to be no process, `attached` gives the text to send in place of its output. `results` go
/// into the last frame.
pub(super) fn serve(
    upgrade: OnUpgrade,
    attach: Attach,
    attached: impl Future<Output = Result<Attached, String>> + Send + 'static,
    results: impl FnOnce() -> Option<Results> + Send + 'static,
) -> Response {
    tokio::spawn(async move {
        let (input, output) = tokio::io::split(TokioIo::new(upgrade.await.map_err(io::Error::other)?));
        let (found, process) = oneshot::channel();
        // The host closes the connection, because a close with unread input would be a reset that overtakes the output.
        tokio::try_join!(send_output(attached, results, found, output), pass_input(input, attach, process))
    });
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "upgrade"), (UPGRADE, "tcp")]).into_response()
}

async fn send_output(
    attached: impl Future<Output = Result<Attached, String>>,
    results: impl FnOnce() -> Option<Results>,
    found: oneshot::Sender<Arc<Process>>,
    mut host: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    match attached.await {
        Ok(Attached { process, output, has_stdout, has_stderr }) => {
            let _ = found.send(process);
            while let Some((channel, bytes)) = output.next().await {
                if (channel == STDOUT && has_stdout) || (channel == STDERR && has_stderr) {
                    host.write_all(&frames::encode(channel, &bytes)).await?;
                }
            }
        }
        Err(text) if text.is_empty() => {}
        Err(text) => host.write_all(&frames::encode(STDOUT, text.as_bytes())).await?,
    }
    let trailer = results().as_ref().map(serde_json::to_vec).transpose()?.unwrap_or_default();
    host.write_all(&frames::encode(END, &trailer)).await
}

async fn pass_input(
    mut host: impl AsyncRead + Unpin,
    Attach { has_input, closes_input }: Attach,
    process: oneshot::Receiver<Arc<Process>>,
) -> io::Result<()> {
    let process = if has_input { process.await.ok() } else { None };
    let mut buffer = Vec::with_capacity(32 << 10);
    let outcome = loop {
        match (host.read_buf(&mut buffer).await, &process) {
            // Input that the process does not take is dropped.
            (Ok(1..), Some(process)) => drop(process.write(&buffer).await),
            (Ok(1..), None) => {}
            (end, _) => break end.map(drop),
        }
        buffer.clear();
    };
    if let Some(process) = process.filter(|_| closes_input) {
        process.close_input().await;
    }
    outcome
}
