//! A container's output and input: logs, and the connections that attach and exec take over.

use std::io;

use aenv_api_types::docker::RELAY_HEADER;
use aenv_control::containers::{Container, Guest, State};
use aenv_guest_protocol::container::{ATTACH_PATH, Action, Attach, LOGS_PATH, Logs};
use aenv_guest_protocol::frames::{self, END, FAILURE, STDOUT};
use aenv_guest_protocol::process::Size;
use aenv_machine::Stream as Connection;
use axum::body::{Body, Bytes};
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::header::{CONNECTION, CONTENT_TYPE, UPGRADE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt, stream};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use jiff::Timestamp;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy, sink, split};
use tokio_util::io::StreamReader;

use super::request::{Named, Parameters, conflict};
use crate::{Caller, Error, Result};

/// Each item is a channel and its bytes.
type Output = BoxStream<'static, aenv_control::Result<(u8, Bytes)>>;

/// Which output a client wants, and in which form.
#[derive(Clone, Copy)]
pub(super) struct Format {
    pub(super) has_stdout: bool,
    pub(super) has_stderr: bool,
    /// A terminal's output has no frames.
    pub(super) is_raw: bool,
}

impl Format {
    fn of(container: &Container, parameters: &Parameters) -> Self {
        let is_raw = container.record.spec.program.terminal.is_some();
        Self { has_stdout: parameters.flag("stdout"), has_stderr: parameters.flag("stderr"), is_raw }
    }

    fn content_type(self) -> &'static str {
        if self.is_raw {
            "application/vnd.docker.raw-stream"
        } else {
            "application/vnd.docker.multiplexed-stream"
        }
    }

    fn output(self, guest: Guest, source: impl AsyncRead + Send + Unpin + 'static) -> Output {
        let all = stream::try_unfold((guest, frames::Reader::new(source)), async |(guest, mut reader)| {
            let frame = guest.carry(reader.next()).await?;
            if !reader.trailer.is_empty() {
                guest.commands().add(serde_json::from_slice(&reader.trailer).unwrap_or_default());
            }
            Ok(frame.map(|frame| (frame, (guest, reader))))
        });
        let wanted = all.try_filter_map(move |(channel, bytes)| async move {
            let is_wanted = if channel == STDOUT { self.has_stdout } else { self.has_stderr };
            Ok(is_wanted.then_some((channel, bytes)))
        });
        wanted.boxed()
    }

    /// An error breaks the reply off, so that no client takes it for whole.
    fn reply(self, output: Output) -> Response {
        let body = Body::from_stream(output.map_ok(move |(channel, bytes)| self.encode(channel, bytes)));
        ([(CONTENT_TYPE, self.content_type())], body).into_response()
    }

    fn encode(self, channel: u8, bytes: Bytes) -> Bytes {
        if self.is_raw { bytes } else { frames::encode(channel, &bytes) }
    }
}

/// The client's connection, if the client has asked to take it over.
pub(super) struct Upgrade {
    pub(super) client: Option<OnUpgrade>,
    /// See [`RELAY_HEADER`].
    is_relay: bool,
}

impl<S: Send + Sync> FromRequestParts<S> for Upgrade {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        let client = parts.extensions.remove().filter(|_| parts.headers.contains_key(UPGRADE));
        Ok(Self { client, is_relay: parts.headers.contains_key(RELAY_HEADER) })
    }
}

pub(super) fn switch_protocols() -> impl IntoResponse {
    (StatusCode::SWITCHING_PROTOCOLS, [(CONNECTION, "Upgrade"), (UPGRADE, "tcp")])
}

/// Joins the client to a process's streams. It gets `earlier` first.
pub(super) fn join(
    guest: Guest,
    process: Box<dyn Connection>,
    earlier: Option<Output>,
    format: Format,
    Upgrade { client, is_relay }: Upgrade,
) -> Response {
    let (from_process, mut to_process) = split(process);
    let output = stream::iter(earlier).flatten().chain(format.output(guest, from_process)).boxed();
    let Some(client) = client else {
        tokio::spawn(async move { to_process.shutdown().await });
        return format.reply(output);
    };
    tokio::spawn(async move {
        let (mut from_client, to_client) = split(TokioIo::new(client.await.map_err(io::Error::other)?));
        let input = async {
            let _ = match is_relay {
                true => frames::copy_from(&mut from_client, &mut to_process).await,
                false => copy(&mut from_client, &mut to_process).await.map(drop),
            };
            let _ = to_process.shutdown().await;
            std::future::pending().await
        };
        tokio::select! {
            _ = send(output, to_client, format, is_relay) => {}
            () = input => {}
        }
        drop(to_process);
        // To close with unread input would reset the connection, and the client could lose the last of the output.
        tokio::time::timeout(LINGER, copy(&mut from_client, &mut sink())).await?
    });
    ([(CONTENT_TYPE, format.content_type())], switch_protocols()).into_response()
}

const LINGER: std::time::Duration = std::time::Duration::from_secs(10);

/// If the client hangs up, the guest drops the rest of the output, and the process goes on.
async fn send(
    mut output: Output,
    mut client: impl AsyncWrite + Unpin,
    format: Format,
    is_relay: bool,
) -> io::Result<()> {
    let format = Format { is_raw: format.is_raw && !is_relay, ..format };
    while let Some(next) = output.next().await {
        let (channel, bytes) = next.unwrap_or_else(|error| (FAILURE, error.to_string().into()));
        client.write_all(&format.encode(channel, bytes)).await?;
        client.flush().await?;
    }
    if is_relay {
        client.write_all(&frames::encode(END, &[])).await?;
    }
    client.shutdown().await
}

pub(super) async fn attach(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    upgrade: Upgrade,
) -> Result<Response> {
    if container.state() == State::Paused {
        return Err(conflict(format!(
            "container {} is paused, unpause the container before attach",
            container.name
        )));
    }
    let format = Format::of(&container, &parameters);
    let guest = Guest::of(&caller, &container).await?;
    let process: Box<dyn Connection> = if parameters.flag("stream") {
        let has_input = parameters.flag("stdin") && container.record.spec.program.has_input;
        guest
            .upgrade(
                ATTACH_PATH,
                &Attach { has_input, closes_input: has_input && container.record.closes_input },
            )
            .await?
    } else {
        Box::new(tokio::io::join(io::Cursor::new(frames::encode(END, &[])), sink()))
    };
    let earlier = match parameters.flag("logs") {
        true => Some(read_log(&guest, format, &Logs::default()).await?),
        false => None,
    };
    Ok(join(guest, process, earlier, format, upgrade))
}

pub(super) async fn logs(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<Response> {
    let format = Format::of(&container, &parameters);
    if !format.has_stdout && !format.has_stderr {
        return Err(Error::invalid("Bad parameters: you must choose at least one stream"));
    } else if !container.record.spec.has_log {
        return Err(Error::new(
            StatusCode::NOT_IMPLEMENTED,
            "configured logging driver does not support reading",
        ));
    }
    let since_epoch = |time: Timestamp| time.as_duration().try_into().unwrap_or_default();
    let request = Logs {
        follow: parameters.flag("follow"),
        has_timestamps: parameters.flag("timestamps"),
        since: parameters.time("since")?.map(since_epoch).unwrap_or_default(),
        until: parameters.time("until")?.map(since_epoch),
        // As under Docker, anything but a count means all.
        tail: parameters.number("tail").ok().flatten(),
    };
    Ok(format.reply(read_log(&Guest::of(&caller, &container).await?, format, &request).await?))
}

async fn read_log(guest: &Guest, format: Format, request: &Logs) -> Result<Output> {
    let body = guest.download(LOGS_PATH, request).await?.into_data_stream();
    Ok(format.output(guest.clone(), StreamReader::new(body.map_err(io::Error::other))))
}

pub(super) fn size(parameters: &Parameters) -> Result<Size> {
    Ok(Size { rows: parameters.number("h")?.unwrap_or(0), cols: parameters.number("w")?.unwrap_or(0) })
}

pub(super) async fn resize(caller: Caller, Named(container): Named, parameters: Parameters) -> Result<()> {
    Guest::of(&caller, &container).await?.act(&Action::Resize(size(&parameters)?)).await?;
    Ok(())
}
