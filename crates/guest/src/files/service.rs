//! The unary calls of `filesystem.Filesystem`.

use std::path::Path;
use std::{fs, io};

use aenv_guest_protocol::connect::Code;
use aenv_sync::blocking;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::post;
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};

use super::entry::Entry;
use crate::account::Accounts;
use crate::caller::Callers;
use crate::error::Context;
use crate::os::create_directories;
use crate::rpc::{Error, Result, Unary};

type Reply = Result<Json<Value>>;

pub(super) fn routes(callers: Callers) -> Router {
    Router::new()
        .route("/filesystem.Filesystem/Stat", post(stat))
        .route("/filesystem.Filesystem/ListDir", post(list))
        .route("/filesystem.Filesystem/MakeDir", post(make_directory))
        .route("/filesystem.Filesystem/Move", post(rename))
        .route("/filesystem.Filesystem/Remove", post(remove))
        .with_state(callers)
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Target {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
struct Move {
    source: String,
    destination: String,
}

fn describe(path: &Path) -> Reply {
    Ok(Json(json!({"entry": Entry::of(path, &Accounts::load())?})))
}

async fn stat(State(callers): State<Callers>, headers: HeaderMap, Unary(target): Unary<Target>) -> Reply {
    let path = callers.of_rpc(&headers)?.resolve(&target.path);
    blocking(move || describe(&path)).await
}

async fn list(State(callers): State<Callers>, headers: HeaderMap, Unary(target): Unary<Target>) -> Reply {
    let path = callers.of_rpc(&headers)?.resolve(&target.path);
    blocking(move || {
        let mut entries = Vec::new();
        walk(&path, target.depth, &Accounts::load(), &mut entries).context(path.display())?;
        Ok(Json(json!({"entries": entries})))
    })
    .await
}

/// Lists depth first, in name order. Files that vanish meanwhile are left out.
fn walk(directory: &Path, depth: u32, accounts: &Accounts, entries: &mut Vec<Entry>) -> io::Result<()> {
    let mut children = fs::read_dir(directory)?.collect::<io::Result<Vec<_>>>()?;
    children.sort_by_cached_key(fs::DirEntry::file_name);
    for child in children {
        entries.extend(Entry::of(&child.path(), accounts).ok());
        if depth > 1 && child.file_type()?.is_dir() {
            ignore_missing(walk(&child.path(), depth - 1, accounts, entries))?;
        }
    }
    Ok(())
}

async fn make_directory(
    State(callers): State<Callers>,
    headers: HeaderMap,
    Unary(target): Unary<Target>,
) -> Reply {
    let caller = callers.of_rpc(&headers)?;
    blocking(move || {
        let path = caller.resolve(&target.path);
        if path.is_dir() {
            let message = format!("directory already exists: {}", path.display());
            return Err(Error::new(Code::AlreadyExists, message));
        }
        create_directories(&path, caller.account.ids())?;
        describe(&path)
    })
    .await
}

async fn rename(State(callers): State<Callers>, headers: HeaderMap, Unary(request): Unary<Move>) -> Reply {
    let caller = callers.of_rpc(&headers)?;
    blocking(move || {
        let (source, destination) = (caller.resolve(&request.source), caller.resolve(&request.destination));
        source.symlink_metadata().context(source.display())?;
        create_directories(destination.parent().unwrap_or(&destination), caller.account.ids())?;
        let step = format!("move {} to {}", source.display(), destination.display());
        fs::rename(&source, &destination).context(step)?;
        describe(&destination)
    })
    .await
}

async fn remove(State(callers): State<Callers>, headers: HeaderMap, Unary(target): Unary<Target>) -> Reply {
    if target.path.is_empty() {
        return Err(Error::invalid("the path to remove is empty"));
    }
    let path = callers.of_rpc(&headers)?.resolve(&target.path);
    blocking(move || {
        let is_directory = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
        ignore_missing(if is_directory { fs::remove_dir_all(&path) } else { fs::remove_file(&path) })
            .context(path.display())?;
        Ok(Json(json!({})))
    })
    .await
}

fn ignore_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
