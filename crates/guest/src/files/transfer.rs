//! `/files`: streamed downloads and uploads.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use axum::Json;
use axum::body::{Body, Bytes};
use axum::extract::{Query, State};
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt, TryStreamExt};
use rustix::fs::XattrFlags;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::entry::{METADATA_PREFIX, metadata};
use super::{blocking, create_directories};
use crate::Context;
use crate::account::{Account, Caller};
use crate::rpc::{Error, Result};
use crate::server::{Agent, Shared};

#[derive(Deserialize)]
pub(super) struct Target {
    path: Option<String>,
    username: Option<String>,
}

/// Unlike an RPC's, this error has a number for its code.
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

pub(super) async fn download(State(agent): Shared, Query(target): Query<Target>) -> Reply {
    let path = Caller::named(target.username.as_deref(), &agent.identity())?
        .resolve(&target.path.unwrap_or_default());
    let file = tokio::fs::File::open(&path).await.context(path.display())?;
    if file.metadata().await?.is_dir() {
        return Err(Error::invalid(format!("{} is a directory", path.display())).into());
    }
    // No length: a file may grow meanwhile, and those in /proc do not know theirs.
    let body = Body::from_stream(ReaderStream::with_capacity(file, 128 << 10));
    Ok(([(CONTENT_TYPE, "application/octet-stream")], body).into_response())
}

pub(super) async fn upload(
    State(agent): Shared,
    Query(target): Query<Target>,
    headers: HeaderMap,
    body: Body,
) -> Reply {
    Ok(Json(consume(body, |chunks| write_files(&agent, target, headers, chunks)).await?).into_response())
}

/// Reads `body` to its end even if `work` fails, or the client would see a broken connection instead of the reason.
pub(crate) async fn consume<F: Future>(
    body: Body,
    work: impl FnOnce(BoxStream<'static, io::Result<Bytes>>) -> F,
) -> F::Output {
    let mut body = body.into_data_stream();
    let (sender, mut chunks) = tokio::sync::mpsc::channel(1);
    let receive = async move {
        while let Some(chunk) = body.next().await {
            let _ = sender.send(chunk.map_err(io::Error::other)).await;
        }
    };
    tokio::join!(
        receive,
        work(futures_util::stream::poll_fn(move |context| chunks.poll_recv(context)).boxed())
    )
    .1
}

async fn write_files(
    agent: &Agent,
    target: Target,
    headers: HeaderMap,
    body: impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static,
) -> Result<Vec<Value>> {
    let caller = Caller::named(target.username.as_deref(), &agent.identity())?;
    let boundary =
        headers.get(CONTENT_TYPE).and_then(|value| multer::parse_boundary(value.to_str().ok()?).ok());
    let no_path = || Error::invalid("name the file with ?path=");
    let upload = Arc::new(Upload { caller, headers });
    let Some(boundary) = boundary else {
        return Ok(vec![upload.write(target.path.ok_or_else(no_path)?, body).await?]);
    };

    let (mut parts, mut written) = (multer::Multipart::new(body, boundary), Vec::new());
    while let Some(part) = parts.next_field().await.map_err(Error::invalid)? {
        if part.name() == Some("file") {
            let path = target
                .path
                .clone()
                .or_else(|| Some(part.file_name()?.replace("%22", "\"")))
                .ok_or_else(no_path)?;
            written.push(upload.clone().write(path, part.map_err(io::Error::other)).await?);
        }
    }
    Ok(written)
}

struct Upload {
    caller: Caller,
    headers: HeaderMap,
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
            let written = create(&path, &self.caller.account, content);
            written.and_then(|()| self.replace_metadata(&path)).context(path.display())?;
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            let (metadata, path) = (metadata(&path), path.to_string_lossy());
            Ok(json!({"name": name, "type": "file", "path": path, "metadata": metadata}))
        })
        .await
    }

    fn replace_metadata(&self, path: &Path) -> io::Result<()> {
        for key in metadata(path).keys() {
            rustix::fs::removexattr(path, format!("{METADATA_PREFIX}{key}"))?;
        }
        for (name, value) in &self.headers {
            if let Some(key) = name.as_str().strip_prefix("x-metadata-") {
                rustix::fs::setxattr(
                    path,
                    format!("{METADATA_PREFIX}{key}"),
                    value.as_bytes(),
                    XattrFlags::empty(),
                )?;
            }
        }
        Ok(())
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

fn create(path: &Path, owner: &Account, content: impl Read) -> io::Result<()> {
    create_directories(path.parent().unwrap_or(path), owner.ids())?;
    let mut file = File::create(path)?;
    // Writing to a device, such as /dev/null, must not take it from everyone else.
    if file.metadata()?.is_file() {
        std::os::unix::fs::fchown(&file, Some(owner.uid), Some(owner.gid))?;
    }
    io::copy(&mut io::BufReader::with_capacity(128 << 10, content), &mut file).map(drop)
}
