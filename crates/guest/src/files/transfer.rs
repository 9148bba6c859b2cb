//! Streamed downloads and uploads: of single files for E2B's clients, and of whole trees for `aenv`'s own.

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use aenv_guest_protocol::archive::{self, Chunks, Unpacker};
use axum::body::Body;
use axum::extract::{Query, State};
use axum::http::header::{ACCEPT_RANGES, CONTENT_ENCODING, CONTENT_RANGE, CONTENT_TYPE, IF_RANGE, RANGE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use futures_util::TryStreamExt;
use http_range_header::{EndPosition, StartPosition};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_util::io::{ReaderStream, StreamReader, SyncIoBridge};

use super::entry::{METADATA_PREFIX, metadata};
use super::write::{FileWriter, Metadata};
use crate::agent::Agent;
use crate::caller::Caller;
use crate::error::Context;
use crate::os::create_directories;
use crate::rpc::{Error, Result, consume};

pub(super) fn routes() -> Router<Agent> {
    Router::new()
        .route("/files", get(download).post(upload))
        .route(archive::PATH, get(download_tree).put(upload_tree))
}

#[derive(Deserialize)]
struct Target {
    path: Option<String>,
    username: Option<String>,
}

#[derive(Deserialize)]
struct Tree {
    path: String,
    name: Option<String>,
    service: Option<String>,
    username: Option<String>,
}

/// An error whose `code` is the HTTP status, where an RPC's is a name.
struct RestError(Error);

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

type Shared = State<Agent>;
type Reply = std::result::Result<Response, RestError>;

async fn download(State(agent): Shared, Query(target): Query<Target>, headers: HeaderMap) -> Reply {
    let opening = Caller::named(&agent, target.username.as_deref(), None)?.blocking(|caller| {
        let path = caller.resolve(&target.path.unwrap_or_default());
        let file = File::open(&path).context(path.display())?;
        if file.metadata()?.is_dir() {
            return Err(Error::invalid(format!("{} is a directory", path.display())));
        }
        Ok(file)
    });
    let mut file = opening.await?;
    let size = file.metadata()?.len();
    let (status, content_range, length) = match wanted_range(&headers, size) {
        None => (StatusCode::OK, None, u64::MAX),
        Some(None) => (StatusCode::RANGE_NOT_SATISFIABLE, Some(format!("bytes */{size}")), 0),
        Some(Some((first, last))) => {
            file.seek(SeekFrom::Start(first))?;
            (StatusCode::PARTIAL_CONTENT, Some(format!("bytes {first}-{last}/{size}")), last - first + 1)
        }
    };
    // There is no Content-Length, because a file may grow meanwhile and files in /proc report no size.
    let content = tokio::io::AsyncReadExt::take(tokio::fs::File::from_std(file), length);
    let body = Body::from_stream(ReaderStream::with_capacity(content, 128 << 10));
    let always = [(CONTENT_TYPE, "application/octet-stream"), (ACCEPT_RANGES, "bytes")];
    Ok((status, always, content_range.map(|range| [(CONTENT_RANGE, range)]), body).into_response())
}

/// The first and the last byte, or `Some(None)` if the file has none of them. HTTP lets a server answer with the whole
/// file instead, which this does for a list of ranges, and for a file that reports no size.
fn wanted_range(headers: &HeaderMap, size: u64) -> Option<Option<(u64, u64)>> {
    let text = headers.get(RANGE).filter(|_| size > 0 && !headers.contains_key(IF_RANGE))?.to_str().ok()?;
    let [range] = http_range_header::parse_range_header(text).ok()?.ranges[..] else { return None };
    let (first, last) = match (range.start, range.end) {
        (StartPosition::FromLast(count), _) => (size.saturating_sub(count), u64::MAX),
        (StartPosition::Index(first), EndPosition::Index(last)) => (first, last),
        (StartPosition::Index(first), EndPosition::LastByte) => (first, u64::MAX),
    };
    Some((first <= last && first < size).then_some((first, last.min(size - 1))))
}

async fn download_tree(State(agent): Shared, Query(tree): Query<Tree>) -> Reply {
    let caller = Caller::named(&agent, tree.username.as_deref(), tree.service.as_deref())?;
    let sources = vec![(caller.files.enter(|| archive::resolve(&caller.resolve(&tree.path)))?, ".".into())];
    let tar =
        archive::piped(move |tar| caller.files.enter(|| archive::pack(sources, tar, |_, _, _| Ok(true))));
    Ok(Body::from_stream(tar).into_response())
}

async fn upload_tree(State(agent): Shared, Query(tree): Query<Tree>, body: Body) -> Reply {
    let unpack = async |chunks| {
        let caller = Caller::named(&agent, tree.username.as_deref(), tree.service.as_deref())?;
        let input = SyncIoBridge::new(StreamReader::new(chunks));
        caller
            .blocking(move |caller| {
                let destination = caller.resolve(&tree.path);
                let owner = &caller.account;
                let parent = destination.parent().filter(|_| !tree.path.ends_with('/'));
                create_directories(parent.unwrap_or(&destination), owner.ids())?;
                let root = archive::target_path(&destination, tree.name.as_deref().map(OsStr::new));
                Result::Ok(Unpacker::for_owner(root, owner.uid, owner.gid).unpack(input)?)
            })
            .await
    };
    consume(body, unpack).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn upload(State(agent): Shared, Query(target): Query<Target>, headers: HeaderMap, body: Body) -> Reply {
    let written = consume(body, |chunks| write_files(agent, target, headers, chunks)).await?;
    Ok(Json(written).into_response())
}

async fn write_files(agent: Agent, target: Target, headers: HeaderMap, body: Chunks) -> Result<Vec<Value>> {
    let caller = Caller::named(&agent, target.username.as_deref(), None)?;
    let boundary =
        headers.get(CONTENT_TYPE).and_then(|value| multer::parse_boundary(value.to_str().ok()?).ok());
    let no_path = || Error::invalid("name the file with ?path=");
    let upload = Arc::new(Upload { caller, headers, scratch: File::open(agent.disk.path().await?)? });
    let Some(boundary) = boundary else {
        let content = SyncIoBridge::new(StreamReader::new(body));
        return Ok(vec![upload.write(target.path.ok_or_else(no_path)?, content).await?]);
    };

    let mut parts = multer::Multipart::new(body, boundary);
    let mut written = Vec::new();
    while let Some(part) = parts.next_field().await.map_err(Error::invalid)? {
        if part.name() == Some("file") {
            let part_name = || Some(part.file_name()?.replace("%22", "\""));
            let path = target.path.clone().or_else(part_name).ok_or_else(no_path)?;
            let content = SyncIoBridge::new(StreamReader::new(part.map_err(io::Error::other)));
            written.push(upload.clone().write(path, content).await?);
        }
    }
    Ok(written)
}

struct Upload {
    caller: Caller,
    headers: HeaderMap,
    scratch: File,
}

impl Upload {
    async fn write(self: Arc<Self>, path: String, content: impl Read + Send + 'static) -> Result<Value> {
        self.caller
            .files
            .clone()
            .blocking(move || {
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
