//! Routes for the tars that builds copy from, with an API key or a signed URL.

use std::time::Duration;

use aenv_control::{KeyHolder, is_same_secret};
use aenv_types::Id;
use axum::body::HttpBody;
use axum::extract::{Request, State};
use axum::http::StatusCode;
use futures_util::{StreamExt, TryStreamExt};
use jiff::Timestamp;
use serde::Deserialize;

use crate::extract::{Query, Segment, chunks};
use crate::signer::sign;
use crate::{Caller, Error, Result, Shared};

/// How long the rest of a refused upload is read, so that a client that is still sending sees the refusal.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

fn parse(key: String) -> Result<Id> {
    key.try_into().map_err(Error::invalid)
}

/// Ask whether a build's files need uploading
#[utoipa::path(get, path = "/aenv/v1/uploads/{key}",
    responses((status = 204, description = "The server has them. If not, the status is 404")))]
pub(crate) async fn check_upload(caller: Caller, Segment(key): Segment) -> Result<StatusCode> {
    match caller.builds.uploads().has(&parse(key)?).await? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Error::new(StatusCode::NOT_FOUND, "the server lacks these files: upload them")),
    }
}

/// Upload a build's files, under a key that stands for their content
#[utoipa::path(put, path = "/aenv/v1/uploads/{key}",
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "They are kept for a week after their last use, or until their room is needed")))]
pub(crate) async fn upload(caller: Caller, Segment(key): Segment, request: Request) -> Result<StatusCode> {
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
pub(crate) struct Signature {
    by: Option<Id>,
    expires: i64,
    token: String,
}

pub(crate) async fn upload_signed(
    State(api): Shared,
    Segment(key): Segment,
    Query(Signature { by, expires, token }): Query<Signature>,
    request: Request,
) -> Result<StatusCode> {
    let refusal = || {
        let message = "this URL is wrong or has expired, or its key was revoked: ask for a new one";
        Error::new(StatusCode::FORBIDDEN, message)
    };
    let expected = sign(api.control.keys.operator_key(), by.as_ref(), &parse(key.clone())?, expires);
    if !is_same_secret(token, expected.as_str()) || expires < Timestamp::now().as_second() {
        return Err(refusal());
    }
    let holder = match by {
        Some(id) => KeyHolder::Of(api.control.keys.get(&id).await?.ok_or_else(refusal)?),
        None => KeyHolder::Operator,
    };
    upload(Caller::new(api, holder), Segment(key), request).await.map(|_| StatusCode::OK)
}
