//! Routes for a volume's files. They take the volume's token in place of an API key, and their errors have text for a code.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_control::{KeyHolder, is_same_secret, volumes};
use aenv_types::Id;
use aenv_volume::{Inode, InodeKind, NewAttributes, Paths};
use axum::extract::{FromRequestParts, Request};
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::{StreamExt, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::extract::{Buffered, Query, Segment, chunks, parse_json};
use crate::signer::volume_token;
use crate::{Api, Caller, Error};

const MAX_DEPTH: usize = 10;
/// How long the rest of a refused upload is read, so that a client that is still sending sees the refusal.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) fn routes(api: Arc<Api>) -> Router {
    Router::new()
        .route("/volumecontent/{id}/file", get(read).put(write))
        .route("/volumecontent/{id}/dir", get(list).post(make_directory))
        .route("/volumecontent/{id}/path", get(stat).patch(update).delete(remove))
        .with_state(api)
}

struct Refusal(Error);

type Result<T> = std::result::Result<T, Refusal>;

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        let status = self.0.status();
        let code = status.canonical_reason().unwrap_or_default().to_ascii_lowercase().replace(' ', "_");
        (status, Json(json!({"code": code, "message": self.0.into_message()}))).into_response()
    }
}

#[derive(Deserialize)]
struct Options {
    path: String,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
    force: Option<bool>,
    depth: Option<usize>,
}

#[derive(Deserialize)]
struct Update {
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<u32>,
}

/// The volume that a request's token is for, and the path in it.
struct Target(Paths, Options);

impl FromRequestParts<Arc<Api>> for Target {
    type Rejection = Refusal;

    async fn from_request_parts(parts: &mut Parts, api: &Arc<Api>) -> Result<Self> {
        let Segment(volume) = Segment::<String>::from_request_parts(parts, api).await?;
        let message =
            "the volume's token is missing or wrong, or its key was revoked: connect to the volume again";
        let refusal = || Error::new(StatusCode::UNAUTHORIZED, message);
        let header = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let token =
            header.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(refusal)?.1.trim();
        let by = token.split_once('.').and_then(|(by, _)| Id::try_from(by.to_owned()).ok());
        if !is_same_secret(token, &volume_token(api.control.keys.operator_key(), by.as_ref(), &volume)) {
            return Err(refusal().into());
        }
        let holder = match by {
            Some(id) => KeyHolder::Of(api.control.keys.get(&id).await?.ok_or_else(refusal)?),
            None => KeyHolder::Operator,
        };
        api.rates.admit(holder.key_id(), Instant::now())?;
        let Query(options) = Query::from_request_parts(parts, api).await?;
        Ok(Self(volumes::files(&Caller::new(api.clone(), holder), &volume).await?, options))
    }
}

impl Options {
    fn attributes(&self) -> NewAttributes {
        NewAttributes { uid: self.uid, gid: self.gid, mode: self.mode, ..NewAttributes::default() }
    }

    fn explain<T>(&self, outcome: aenv_volume::Result<T>) -> Result<T> {
        Ok(outcome.map_err(|error| Error::from(error).about(&format!("{:.1000}", self.path)))?)
    }

    fn describe(&self, outcome: aenv_volume::Result<Inode>) -> Result<Json<Value>> {
        Ok(Json(entry(&self.path, &self.explain(outcome)?)))
    }
}

fn entry(path: &str, inode: &Inode) -> Value {
    let names = Vec::from_iter(path.split('/').filter(|name| !matches!(*name, "" | ".")));
    let mut entry = json!({
        "name": names.last().unwrap_or(&"/"),
        "path": format!("/{}", names.join("/")),
        "type": if inode.is_directory() { "directory" } else { "file" },
        "size": inode.size,
        "mode": inode.mode,
        "uid": inode.uid,
        "gid": inode.gid,
        "atime": inode.accessed,
        "mtime": inode.modified,
        "ctime": inode.changed,
    });
    if let InodeKind::Symlink { target } = &inode.kind {
        entry["type"] = json!("symlink");
        entry["target"] = json!(String::from_utf8_lossy(target));
    }
    entry
}

async fn read(Target(files, options): Target) -> Result<Response> {
    let (size, content) = options.explain(files.read(&options.path).await)?;
    let headers = [(CONTENT_TYPE, "application/octet-stream".into()), (CONTENT_LENGTH, size.to_string())];
    Ok((headers, axum::body::Body::from_stream(content)).into_response())
}

async fn write(Target(files, options): Target, request: Request) -> Result<(StatusCode, Json<Value>)> {
    let mut body = Box::pin(chunks(request.into_body()).fuse());
    let written =
        files.write(&options.path, &options.attributes(), options.force == Some(true), &mut body).await;
    if written.is_err() {
        tokio::spawn(tokio::time::timeout(DRAIN_TIMEOUT, body.try_for_each(|_| std::future::ready(Ok(())))));
    }
    Ok((StatusCode::CREATED, options.describe(written)?))
}

async fn list(Target(files, options): Target) -> Result<Json<Vec<Value>>> {
    let depth = options.depth.unwrap_or(1);
    if !(1..=MAX_DEPTH).contains(&depth) {
        return Err(Error::invalid(format!("the depth is out of range: ask for 1 to {MAX_DEPTH}")).into());
    }
    let listed = options.explain(files.list(&options.path, depth).await)?;
    Ok(Json(listed.iter().map(|(path, inode)| entry(&format!("{}{path}", options.path), inode)).collect()))
}

async fn make_directory(Target(files, options): Target) -> Result<(StatusCode, Json<Value>)> {
    let made = files.make_directory(&options.path, &options.attributes(), options.force == Some(true)).await;
    Ok((StatusCode::CREATED, options.describe(made)?))
}

async fn stat(Target(files, options): Target) -> Result<Json<Value>> {
    options.describe(files.stat(&options.path).await)
}

async fn update(Target(files, options): Target, Buffered(call): Buffered) -> Result<Json<Value>> {
    let Update { uid, gid, mode } = parse_json(call.body())?;
    options.describe(
        files.update(&options.path, &NewAttributes { uid, gid, mode, ..NewAttributes::default() }).await,
    )
}

async fn remove(Target(files, options): Target) -> Result<StatusCode> {
    options.explain(files.remove(&options.path).await).map(|()| StatusCode::NO_CONTENT)
}
