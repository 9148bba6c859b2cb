//! Extractors whose refusals are our JSON errors, and name the field at fault.

use aenv_store::Id;
use axum::body::Bytes;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::request::Parts;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// A JSON body, whatever its declared type. No body is `{}`.
pub(crate) struct Body<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Error;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let bytes = Bytes::from_request(request, state).await.map_err(|refusal| {
            Error::new(refusal.status(), format!("cannot read the body, whose limit is 2 MiB: {refusal}"))
        })?;
        let text = match bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes).trim_ascii() {
            b"" | b"null" => b"{}",
            text => text,
        };
        let parsed = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(text));
        parsed.map(Self).map_err(|error| Error::invalid(format!("the request's JSON is wrong: {error}")))
    }
}

pub(crate) struct Query<T>(pub(crate) T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Query<T> {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> Result<Self> {
        axum::extract::Query::try_from_uri(&parts.uri).map(|query| Self(query.0)).map_err(Error::invalid)
    }
}

/// The route's one parameter, decoded.
pub(crate) struct Segment(pub(crate) String);

impl<S: Send + Sync> FromRequestParts<S> for Segment {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        axum::extract::Path::from_request_parts(parts, state)
            .await
            .map(|path| Self(path.0))
            .map_err(Error::invalid)
    }
}

pub(crate) struct SandboxId(pub(crate) Id);

impl SandboxId {
    /// Text that is no ID names no sandbox.
    pub(crate) fn parse(text: &str) -> aenv_sandbox::Result<Id> {
        text.trim()
            .to_ascii_lowercase()
            .try_into()
            .map_err(|_| aenv_sandbox::Error::NotFound(format!("{text:?}")))
    }
}

impl<S: Send + Sync> FromRequestParts<S> for SandboxId {
    type Rejection = Error;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> Result<Self> {
        Ok(Self(Self::parse(&Segment::from_request_parts(parts, state).await?.0)?))
    }
}
