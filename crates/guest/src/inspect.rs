//! Lists, hashes and reads files, for the host to compare. This runs in a VM in which no other process has run.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::archive;
use aenv_guest_protocol::inspect::{
    DIGEST_PATH, EDIT_PATH, Edited, Entry, LIST_PATH, READ_PATH, RESOLVE_PATH,
};
use aenv_guest_protocol::process::Blob;
use aenv_sync::blocking;
use axum::body::Body;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use sha2::{Digest, Sha256};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::agent::Agent;
use crate::disk::Upper;
use crate::error::Context;
use crate::rpc::{Result, Unary, consume};
use crate::{edit, export, xattr};

/// In base64 and JSON, this is within what the host accepts.
const MAX_LISTING: usize = 40 << 20;
const ENTRY_OVERHEAD: usize = 200;

/// One result for each path of the request.
type Reply<T> = Result<Json<Vec<T>>>;

pub(crate) fn routes() -> Router<Agent> {
    Router::new()
        .route(LIST_PATH, post(list))
        .route(DIGEST_PATH, post(digest))
        .route(READ_PATH, post(read))
        .route(RESOLVE_PATH, post(resolve))
        .route(EDIT_PATH, post(apply_edits))
}

async fn list(State(agent): State<Agent>, Unary(directories): Unary<Vec<Blob>>) -> Reply<Option<Vec<Entry>>> {
    let uppers = agent.disk.uppers();
    let disk = agent.disk.path().await?;
    let is_written = move |path: &Path| {
        uppers.iter().any(|Upper { place, name }| match path.strip_prefix(place) {
            // Collecting the components drops a trailing slash, which a mounted file would not take.
            Ok(within) => {
                PathBuf::from_iter(disk.join(name).join(within).components()).symlink_metadata().is_ok()
            }
            Err(_) => place.starts_with(path),
        })
    };
    let mut bytes = 0;
    for_each(directories, move |directory| {
        if export::is_mounted(directory) {
            return Ok(Some(Vec::new()));
        }
        let mut entries = Vec::new();
        for child in fs::read_dir(directory)? {
            let path = child?.path();
            let file = path.symlink_metadata()?;
            if !export::is_left_out(&path, &file) {
                let entry = describe(&path, &file, is_written(&path))?;
                bytes +=
                    ENTRY_OVERHEAD + entry.name.0.len() + entry.target.as_ref().map_or(0, |it| it.0.len());
                entries.push(entry);
            }
            if bytes > MAX_LISTING {
                return Ok(None);
            }
        }
        Ok(Some(entries))
    })
    .await
}

async fn digest(Unary(paths): Unary<Vec<Blob>>) -> Reply<Blob> {
    for_each(paths, |path| {
        let mut hasher = Sha256::new();
        io::copy(&mut io::BufReader::with_capacity(128 << 10, File::open(path)?), &mut hasher)?;
        Ok(blob(hasher.finalize().to_vec()))
    })
    .await
}

async fn read(Unary(paths): Unary<Vec<Blob>>) -> Body {
    Body::from_stream(archive::piped(move |mut output| {
        for path in paths {
            io::copy(&mut File::open(OsStr::from_bytes(&path.0))?, &mut output)?;
        }
        output.flush()
    }))
}

async fn resolve(Unary(paths): Unary<Vec<Blob>>) -> Reply<Blob> {
    for_each(paths, |path| {
        let resolved = |part: &Path| Some(part.canonicalize().ok()?.join(path.strip_prefix(part).ok()?));
        Ok(blob(path.ancestors().find_map(resolved).unwrap_or_default().into_os_string().into_vec()))
    })
    .await
}

async fn apply_edits(State(agent): State<Agent>, request: Body) -> Reply<Edited> {
    let layers = agent.disk.new_layers();
    let apply = |chunks| {
        let request = SyncIoBridge::new(StreamReader::new(chunks));
        blocking(move || edit::apply("/".as_ref(), &layers, request))
    };
    Ok(Json(consume(request, apply).await?))
}

async fn for_each<T: Send + 'static>(
    paths: Vec<Blob>,
    mut look: impl FnMut(&Path) -> io::Result<T> + Send + 'static,
) -> Reply<T> {
    blocking(move || {
        let paths = paths.iter().map(|path| Path::new(OsStr::from_bytes(&path.0)));
        Ok(Json(paths.map(|path| look(path).context(path.display())).collect::<io::Result<_>>()?))
    })
    .await
}

fn describe(path: &Path, file: &fs::Metadata, is_written: bool) -> io::Result<Entry> {
    let mut attributes = if file.is_symlink() { Vec::new() } else { xattr::without_overlay(path) };
    attributes.sort();
    let digest = || serde_json::to_vec(&attributes).map(|all| blob(Sha256::digest(all).to_vec()));
    let target = file.is_symlink().then(|| path.read_link()).transpose()?;
    Ok(Entry {
        name: blob(path.file_name().unwrap_or_default().as_bytes().into()),
        mode: file.mode(),
        owner: (file.uid(), file.gid()),
        size: if file.is_file() { file.len() } else { file.rdev() },
        modified: (file.mtime(), file.mtime_nsec()),
        target: target.map(|path| blob(path.into_os_string().into_vec())),
        attributes: (!attributes.is_empty()).then(digest).transpose()?,
        is_written,
    })
}

fn blob(bytes: Vec<u8>) -> Blob {
    Blob(bytes.into())
}
