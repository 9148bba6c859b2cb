//! Extractors whose refusals are our JSON errors, and name the field at fault.

use std::io;
use std::time::Duration;

use aenv_control::{Call, parse_sandbox_id};
use aenv_types::SandboxId;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Path, Request};
use axum::http::StatusCode;
use axum::http::request::Parts;
use futures_util::{Stream, TryStreamExt};
use serde::de::DeserializeOwned;

use crate::{Error, Result};

const MAX_BODY: usize = 2 << 20;
/// The limit for receiving a whole JSON body, or one chunk of an upload.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// A JSON body, whatever its declared type.
pub(crate) struct Body<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        parse_json(Buffered::from_request(request, state).await?.0.body()).map(Self)
    }
}

/// The request with its whole body, for an operation that may have to forward it.
pub(crate) struct Buffered(pub(crate) Call);

impl<S: Send + Sync> FromRequest<S> for Buffered {
    type Rejection = Error;

    async fn from_request(request: Request, _: &S) -> Result<Self> {
        let (head, body) = request.into_parts();
        let late = |_| {
            Error::new(StatusCode::REQUEST_TIMEOUT, "the body took over the limit of a minute: send it again")
        };
        let body = tokio::time::timeout(BODY_TIMEOUT, collect(body)).await.map_err(late)??;
        Ok(Self(Call::from_parts(head, body)))
    }
}

/// An empty body counts as `{}`.
pub(crate) fn parse_json<T: DeserializeOwned>(body: &[u8]) -> Result<T> {
    let text = match without_bom(body).trim_ascii() {
        b"" | b"null" => b"{}",
        text => text,
    };
    let wrong =
        |error: &dyn std::fmt::Display| Error::invalid(format!("the request's JSON is wrong: {error}"));
    let mut parser = serde_json::Deserializer::from_slice(text);
    let parsed = serde_path_to_error::deserialize(&mut parser).map_err(|error| wrong(&error))?;
    parser.end().map(|()| parsed).map_err(|error| wrong(&error))
}

/// Skips the byte order mark that some editors write.
pub(crate) fn without_bom(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(text)
}

/// An upload, which fails if its sender stalls.
pub(crate) fn chunks(body: axum::body::Body) -> impl Stream<Item = io::Result<Bytes>> + Send {
    futures_util::stream::try_unfold(body.into_data_stream(), |mut body| async move {
        let stalled = |_| io::Error::new(io::ErrorKind::TimedOut, "nothing came for a minute: send it again");
        let chunk = tokio::time::timeout(BODY_TIMEOUT, body.try_next()).await.map_err(stalled)?;
        Ok(chunk.map_err(io::Error::other)?.map(|chunk| (chunk, body)))
    })
}

async fn collect(body: axum::body::Body) -> Result<Bytes> {
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    let mut length = 0;
    // Reading on for a while lets a client that is still sending see the refusal.
    while length <= 16 * MAX_BODY
        && let Some(chunk) = chunks.try_next().await.map_err(Error::invalid)?
    {
        length += chunk.len();
        if length <= MAX_BODY {
            bytes.extend_from_slice(&chunk);
        }
    }
    if length > MAX_BODY {
        return Err(Error::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            "the body is over the limit of 2 MiB: send large data as files",
        ));
    }
    Ok(bytes.into())
}

pub(crate) struct Query<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        axum::extract::Query::try_from_uri(&parts.uri).map(|query| Self(query.0)).map_err(Error::invalid)
    }
}

/// The route's parameter, or a tuple of them, decoded.
pub(crate) struct Segment<T = String>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned + Send> FromRequestParts<S> for Segment<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        let Path(parameters) = Path::from_request_parts(parts, state).await.map_err(Error::invalid)?;
        Ok(Self(parameters))
    }
}

/// The route's only parameter, as a sandbox's ID.
pub(crate) struct SandboxPath(pub(crate) SandboxId);

impl<S: Send + Sync> FromRequestParts<S> for SandboxPath {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Self(parse_sandbox_id(&Segment::<String>::from_request_parts(parts, state).await?.0)?))
    }
}
