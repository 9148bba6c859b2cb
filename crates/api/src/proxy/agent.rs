//! Requests for a guest's agent.

use aenv_control::{Control, Guest};
use aenv_guest_protocol::archive;
use aenv_guest_protocol::connect::{self, Code, End, Frame, STREAM_CONTENT_TYPE};
use aenv_sandbox::Refusal;
use aenv_types::{Sandbox, State};
use anyhow::anyhow;
use axum::body::{Body, Bytes, HttpBody};
use axum::extract::Request;
use axum::http::header::{CONTENT_TYPE, HOST};
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};

use super::commands::CommandCall;
use super::guest::{send, unreachable};
use super::secrets::{self, carries};
use super::signature::Signature;
use crate::{Error, Result};

/// Headers pass, either way, only if their names start with one of these. Keys, tokens and cookies do not.
const FORWARDED: [&str; 10] = [
    "content-type",
    "content-encoding",
    "range",
    "if-range",
    "content-range",
    "accept-ranges",
    "authorization",
    "connect-",
    "keepalive-ping-",
    "x-metadata-",
];
/// A signed URL may be opened in a browser, where the guest's reply must not act as a page of this server's.
const FOR_BROWSERS: [(&str, &str); 3] = [
    ("content-security-policy", "sandbox"),
    ("x-content-type-options", "nosniff"),
    ("access-control-allow-origin", "*"),
];

/// Checks the request's token or signature. Returns the response if the request needs no guest.
pub(super) fn admit(
    sandbox: &Sandbox,
    signature: Option<&Signature>,
    request: &Request,
) -> Result<Option<Response>> {
    let path = request.uri().path();
    if !carries(request.headers(), "x-access-token", &sandbox.access_token) {
        match (signature, path, sandbox.state) {
            (Some(signature), ..) => signature.check(sandbox)?,
            // Health needs no token, but without one it must not wake or touch the guest.
            (_, "/health", State::Paused { .. }) => {
                return Err(unreachable(aenv_sandbox::Error::Refused(sandbox.id.clone(), Refusal::Paused)));
            }
            (_, "/health", _) => return Ok(Some(StatusCode::NO_CONTENT.into_response())),
            _ => {
                let message =
                    "the sandbox's token is missing or wrong: send its envdAccessToken in X-Access-Token";
                return Err(Error::new(StatusCode::UNAUTHORIZED, message));
            }
        }
    }
    if !is_public(path) {
        return Err(Error::new(StatusCode::NOT_IMPLEMENTED, format!("the agent has no route {path}")));
    }
    Ok(None)
}

pub(super) async fn forward(control: &Control, guest: Guest, mut request: Request) -> Result<Response> {
    *request.uri_mut() = secrets::without_signature(request.uri())?;
    *request.headers_mut() = forwarded(request.headers());
    request.headers_mut().insert(HOST, HeaderValue::from_static("sandbox"));
    let command = CommandCall::of(control, &guest, &mut request).await?;
    let mut unresponsive = Box::pin(guest.agent.until_unresponsive());
    let cause = anyhow!("the sandbox has frozen it, or has no memory or CPU left for it");
    let message = aenv_sandbox::Error::Unresponsive(guest.sandbox.id.clone(), cause).to_string();
    let (parts, mut body) = tokio::select! {
        response = send(control, &guest, request) => response?.into_parts(),
        () = &mut unresponsive => return Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, message)),
    };
    let is_rpc = parts.headers.get(CONTENT_TYPE).is_some_and(|kind| kind == STREAM_CONTENT_TYPE);
    if let Some(command) = command.filter(|_| is_rpc) {
        body = command.follow(body);
    }
    if body.size_hint().exact().is_none() {
        let last = if is_rpc {
            let error = Some(connect::Error { code: Code::Internal, message });
            Ok(Frame::<()>::End(End { error, results: None }).encode())
        } else {
            Err(axum::Error::new(message))
        };
        body = cut_short(body, unresponsive, last);
    }
    Ok((parts.status, forwarded(&parts.headers), FOR_BROWSERS, body).into_response())
}

/// Ends `body` with `last` if `event` comes before its own end.
fn cut_short(
    body: Body,
    event: impl Future<Output = ()> + Send + Unpin + 'static,
    last: std::result::Result<Bytes, axum::Error>,
) -> Body {
    Body::from_stream(stream::unfold(Some((body.into_data_stream(), event, last)), async |state| {
        let (mut chunks, mut event, last) = state?;
        tokio::select! {
            chunk = chunks.next() => Some((chunk?, Some((chunks, event, last)))),
            () = &mut event => Some((last, None)),
        }
    }))
}

/// The agent's other routes are only for the host.
fn is_public(path: &str) -> bool {
    let method =
        path.strip_prefix("/process.Process/").or_else(|| path.strip_prefix("/filesystem.Filesystem/"));
    matches!(path, "/health" | "/files" | archive::PATH)
        || method.is_some_and(|method| method.bytes().all(|byte| byte.is_ascii_alphabetic()))
}

fn forwarded(headers: &HeaderMap) -> HeaderMap {
    let passing =
        headers.iter().filter(|(name, _)| FORWARDED.iter().any(|prefix| name.as_str().starts_with(prefix)));
    passing.map(|(name, value)| (name.clone(), value.clone())).collect()
}
