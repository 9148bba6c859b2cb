//! `/files`: streamed downloads and uploads.

use std::io::{self, Read};
use std::path::PathBuf;
use std::sync::Arc;

use aenv_sync::blocking;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::{Stream, TryStreamExt};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::entry::{METADATA_PREFIX, metadata};
use super::write::{FileWriter, Metadata};
use crate::caller::{Caller, Callers};
use crate::disk::Disk;
use crate::error::Context;
use crate::rpc::{Error, Result, consume};

pub(super) fn routes(callers: Callers, disk: Disk) -> Router {
    Router::new().route("/files", get(download).post(upload)).with_state((callers, disk))
}

#[derive(Deserialize)]
struct Target {
    path: Option<String>,
    username: Option<String>,
}

/// An error whose `code` is the HTTP status, where an RPC's is a name.
pub(super) struct RestError(Error);

impl<E: Into<Error>> From<E> for RestError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

impl IntoResponse for RestError {
    fn into_response(self) -> Response {
        let status = self.0.status();
        (status, Json(json!({"code": status.as_u16(), "message": self.0.0.message}))).into_response()
    }
}

pub(super) type Reply = std::result::Result<Response, RestError>;

async fn download(State((callers, _)): State<(Callers, Disk)>, Query(target): Query<Target>) -> Reply {
    let path = callers.named(target.username.as_deref())?.resolve(&target.path.unwrap_or_default());
    let file = tokio::fs::File::open(&path).await.context(path.display())?;
    if file.metadata().await?.is_dir() {
        return Err(Error::invalid(format!("{} is a directory", path.display())).into());
    }
    // There is no Content-Length, because a file may grow meanwhile and files in /proc report no size.
    let body = Body::from_stream(ReaderStream::with_capacity(file, 128 << 10));
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

async fn upload(
    State((callers, disk)): State<(Callers, Disk)>,
    Query(target): Query<Target>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    Ok(Json(consume(body, |chunks| write_files(callers, disk, target, headers, chunks)).await?)
        .into_response())
}

async fn write_files(
    callers: Callers,
    disk: Disk,
    target: Target,
    headers: HeaderMap,
    body: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
) -> Result<Vec<Value>> {
    let caller = callers.named(target.username.as_deref())?;
    let boundary =
        headers.get(CONTENT_TYPE).and_then(|value| multer::parse_boundary(value.to_str().ok()?).ok());
    let no_path = || Error::invalid("name the file with ?path=");
    let upload = Arc::new(Upload { caller, headers, scratch: disk.path().await? });
    let Some(boundary) = boundary else {
        return Ok(vec![upload.write(target.path.ok_or_else(no_path)?, body).await?]);
    };

    let mut parts = multer::Multipart::new(body, boundary);
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(Error::invalid)? {
        if part.name() == Some("file") {
            let part_name = || Some(part.file_name()?.replace("%22", "\""));
            let path = target.path.clone().or_else(part_name).ok_or_else(no_path)?;
            written.push(upload.clone().write(path, part.map_err(io::Error::other)).await?);
        }
    }
    Ok(written)
}

struct Upload {
    caller: Caller,
    headers: HeaderMap,
    scratch: PathBuf,
}

impl Upload {
    async fn write(
        self: Arc<Self>,
        path: String,
        content: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
    ) -> Result<Value> {
        let content = SyncIoBridge::new(StreamReader::new(content));
        blocking(move || {
            let path = self.caller.resolve(&path);
            let content = decoded(content, &self.headers)?;
            let owner = self.caller.account.ids();
            let writer =
                FileWriter { path: &path, owner, metadata: &self.metadata(), scratch: &self.scratch };
            writer.write(content).context(path.display())?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let metadata = metadata(&path);
            let path = path.to_string_lossy();
            Ok(json!({"name": name, "type": "file", "path": path, "metadata": metadata}))
        })
        .await
    }

    fn metadata(&self) -> Metadata {
        let pairs = self.headers.iter().filter_map(|(name, value)| {
            let key = name.as_str().strip_prefix("x-metadata-")?;
            Some((format!("{METADATA_PREFIX}{key}").into(), value.as_bytes().into()))
        });
        pairs.collect()
    }
}

fn decoded(content: impl Read + 'static, headers: &HeaderMap) -> Result<Box<dyn Read>> {
    match headers.get(CONTENT_ENCODING) {
        None => Ok(Box::new(content)),
        Some(name) if name.as_bytes().eq_ignore_ascii_case(b"gzip") => {
            Ok(Box::new(flate2::read::MultiGzDecoder::new(content)))
        }
        Some(name) => Err(Error::invalid(format!("the encoding {name:?} is unknown: use gzip or none"))),
    }
}
