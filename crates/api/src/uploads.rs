//! The tars that builds copy from. E2B's clients send theirs without the API key, so those go to a signed URL.

use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::KeyHolder;
use aenv_types::Id;
use axum::body::HttpBody;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::StatusCode;
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::routing::{MethodRouter, put};
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Query, Segment, chunks};
use crate::{Api, Caller, Error, Result, Scheme, Shared, is_same_secret};

const SIGNED_PATH: &str = "/aenv/v1/signed-uploads";
/// Until the upload starts.
const SIGNATURE_LASTS: Duration = Duration::from_secs(3600);
/// How long the rest of a refused upload is read, so that a client that is still sending sees the refusal.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(check_upload, upload))
}

pub(crate) fn signed_route(api: Arc<Api>) -> (String, MethodRouter) {
    (format!("{SIGNED_PATH}/{{key}}"), put(upload_signed).with_state(api))
}

/// Makes URLs that act for one API key, and so end when that is revoked.
pub(crate) struct Signer<'a> {
    secret: &'a str,
    /// The server's own key has no ID.
    by: Option<&'a Id>,
}

impl<'a> Signer<'a> {
    pub(crate) fn new(secret: &'a str, by: Option<&'a Id>) -> Self {
        Self { secret, by }
    }

    /// On the host that the client of `request` has asked for.
    pub(crate) fn url(&self, key: &Id, request: &Parts) -> Result<String> {
        let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
        let is_secure = matches!(request.extensions.get(), Some(ConnectInfo(Scheme::Https)))
            || header("x-forwarded-proto").is_some_and(|scheme| scheme.eq_ignore_ascii_case("https"));
        let host =
            header(HOST.as_str()).ok_or_else(|| Error::invalid("the request has no Host: send one"))?;
        let expires = (Timestamp::now() + SIGNATURE_LASTS).as_second();
        let (scheme, token) = (if is_secure { "https" } else { "http" }, self.sign(key, expires));
        let by = self.by.map(|id| format!("by={id}&")).unwrap_or_default();
        Ok(format!("{scheme}://{host}{SIGNED_PATH}/{key}?{by}expires={expires}&token={token}"))
    }

    fn sign(&self, key: &Id, expires: i64) -> Id {
        let inputs = [b"upload", self.secret.as_bytes(), key.as_str().as_bytes(), &expires.to_le_bytes()];
        Id::derived_for(self.by.map(Id::as_str), &inputs)
    }
}

fn parse(key: String) -> Result<Id> {
    key.try_into().map_err(Error::invalid)
}

/// Ask whether a build's files need uploading
#[utoipa::path(get, path = "/aenv/v1/uploads/{key}", params(("key" = String, Path)),
    responses((status = 204, description = "The server has them. If not, the status is 404")))]
async fn check_upload(caller: Caller, Segment(key): Segment) -> Result<StatusCode> {
    match caller.builds.uploads().has(&parse(key)?).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Error::new(StatusCode::NOT_FOUND, "the server lacks these files: upload them")),
    }
}

/// Upload a build's files, under a key that stands for their content
#[utoipa::path(put, path = "/aenv/v1/uploads/{key}", params(("key" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "They are kept for a week after their last use, or until their room is needed")))]
async fn upload(caller: Caller, Segment(key): Segment, request: Request) -> Result<StatusCode> {
    let (key, length) = (parse(key)?, request.body().size_hint().exact());
    let mut tar = Box::pin(chunks(request.into_body()).fuse());
    let outcome = caller.builds.uploads().put(&key, length, &mut tar).await;
    if outcome.is_err() {
        tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, tar.try_for_each(|_| std::future::ready(Ok(())))));
    }
    outcome?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Signature {
    by: Option<Id>,
    expires: i64,
    token: String,
}

async fn upload_signed(
    State(api): Shared,
    Segment(key): Segment,
    Query(Signature { by, expires, token }): Query<Signature>,
    request: Request,
) -> Result<StatusCode> {
    let refusal = || {
        let message = "this URL is wrong or has expired, or its key was revoked: ask for a new one";
        Error::new(StatusCode::FORBIDDEN, message)
    };
    let expected = Signer::new(&api.key, by.as_ref()).sign(&parse(key.clone())?, expires);
    if !is_same_secret(token, expected.as_str()) || expires < Timestamp::now().as_second() {
        return Err(refusal());
    }
    let holder = match by {
        Some(id) => KeyHolder::Of(api.catalog.key(&id).await?.ok_or_else(refusal)?),
        None => KeyHolder::Operator,
    };
    upload(Caller::new(api, holder), Segment(key), request).await.map(|_| StatusCode::OK)
}
