//! Routes for the tars that builds copy from, with an API key or a signed URL.

use std::sync::Arc;
use std::time::Duration;

use aenv_control::{KeyHolder, is_same_secret};
use aenv_types::Id;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use axum::routing::{MethodRouter, put};
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde::Deserialize;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Query, Segment, chunks};
use crate::signer::{SIGNED_PATH, Signer};
use crate::{Api, Caller, Error, Result, Shared};

/// How long the rest of a refused upload is read, so that a client that is still sending sees the refusal.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(check_upload, upload))
}

pub(crate) fn signed_route(api: Arc<Api>) -> (String, MethodRouter) {
    (format!("{SIGNED_PATH}/{{key}}"), put(upload_signed).with_state(api))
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
    let key = parse(key)?;
    let length = request.body().size_hint().exact();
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
    let expected =
        Signer::new(api.control.keys.operator_key(), by.as_ref()).sign(&parse(key.clone())?, expires);
    if !is_same_secret(token, expected.as_str()) || expires < Timestamp::now().as_second() {
        return Err(refusal());
    }
    let holder = match by {
        Some(id) => KeyHolder::Of(api.control.keys.get(&id).await?.ok_or_else(refusal)?),
        None => KeyHolder::Operator,
    };
    upload(Caller::new(api, holder), Segment(key), request).await.map(|_| StatusCode::OK)
}
