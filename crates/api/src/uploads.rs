//! The tars that builds copy from. E2B's clients send theirs without the API key, so those go to a signed URL.

use std::sync::Arc;
use std::time::Duration;

use aenv_store::Id;
use axum::body::HttpBody;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::StatusCode;
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::routing::{MethodRouter, put};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde::Deserialize;
use subtle::ConstantTimeEq;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Query, Segment};
use crate::{Api, Error, Result, Scheme, Shared};

const SIGNED_PATH: &str = "/aenv/v1/signed-uploads";
/// Until the upload starts.
const SIGNATURE_LASTS: Duration = Duration::from_secs(3600);

pub(crate) fn routes() -> OpenApiRouter<Arc<Api>> {
    OpenApiRouter::new().routes(routes!(check_upload, upload))
}

pub(crate) fn signed_route() -> (String, MethodRouter<Arc<Api>>) {
    (format!("{SIGNED_PATH}/{{key}}"), put(upload_signed))
}

/// On the host that the client of `request` has asked for.
pub(crate) fn signed_url(api: &Api, key: &Id, request: &Parts) -> Result<String> {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure = matches!(request.extensions.get(), Some(ConnectInfo(Scheme::Https)))
        || header("x-forwarded-proto").is_some_and(|scheme| scheme.eq_ignore_ascii_case("https"));
    let host = header(HOST.as_str()).ok_or_else(|| Error::invalid("the request has no Host: send one"))?;
    let expires = (Timestamp::now() + SIGNATURE_LASTS).as_second();
    let (scheme, token) = (if is_secure { "https" } else { "http" }, sign(api, key, expires));
    Ok(format!("{scheme}://{host}{SIGNED_PATH}/{key}?expires={expires}&token={token}"))
}

fn sign(api: &Api, key: &Id, expires: i64) -> Id {
    Id::derived(&[b"upload", api.key.as_bytes(), key.as_str().as_bytes(), &expires.to_le_bytes()])
}

fn parse(key: String) -> Result<Id> {
    key.try_into().map_err(Error::invalid)
}

/// Ask whether a build's files need uploading
#[utoipa::path(get, path = "/aenv/v1/uploads/{key}", params(("key" = String, Path)),
    responses((status = 204, description = "The server has them. If not, the status is 404")))]
async fn check_upload(State(api): Shared, Segment(key): Segment) -> Result<StatusCode> {
    match api.builds.uploads().has(&parse(key)?).map_err(Error::internal)? {
        true => Ok(StatusCode::NO_CONTENT),
        false => Err(Error::new(StatusCode::NOT_FOUND, "the server lacks these files: upload them")),
    }
}

/// Upload a build's files, under a key that stands for their content
#[utoipa::path(put, path = "/aenv/v1/uploads/{key}", params(("key" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "They are kept for a week after their last use")))]
async fn upload(State(api): Shared, Segment(key): Segment, request: Request) -> Result<StatusCode> {
    let (length, tar) = (request.body().size_hint().exact(), request.into_body().into_data_stream());
    api.builds.uploads().put(&parse(key)?, length, tar.map_err(std::io::Error::other)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize)]
struct Signature {
    expires: i64,
    token: String,
}

async fn upload_signed(
    State(api): Shared,
    Segment(key): Segment,
    Query(Signature { expires, token }): Query<Signature>,
    request: Request,
) -> Result<StatusCode> {
    let is_genuine = sign(&api, &parse(key.clone())?, expires).as_str().as_bytes().ct_eq(token.as_bytes());
    if !bool::from(is_genuine) || expires < Timestamp::now().as_second() {
        return Err(Error::new(StatusCode::FORBIDDEN, "this URL is wrong or has expired: ask for a new one"));
    }
    upload(State(api), Segment(key), request).await.map(|_| StatusCode::OK)
}
