//! The unary calls of `filesystem.Filesystem`.

use std::path::Path;

use std::{fs, io};

use aenv_guest_protocol::connect::Code;
use axum::Json;
use axum::extract::State;
use axum::http::HeaderMap;
use serde::Deserialize;
use serde_json::{Value, json};

use super::entry::Entry;
use super::{blocking, create_directories};
use crate::Context;
use crate::account::{Accounts, Caller};
use crate::rpc::{Error, Result, Unary};
use crate::server::Shared;

type Reply = Result<Json<Value>>;

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Target {
    path: String,
    depth: u32,
}

#[derive(Deserialize)]
pub(super) struct Move {
    source: String,
    destination: String,
}

fn describe(path: &Path) -> Reply {
    Ok(Json(json!({"entry": Entry::of(path, &Accounts::load())?})))
}

pub(super) async fn stat(State(agent): Shared, headers: HeaderMap, Unary(target): Unary<Target>) -> Reply {
    let path = Caller::of_rpc(&headers, &agent.identity())?.resolve(&target.path);
    blocking(move || describe(&path)).await
}

pub(super) async fn list(State(agent): Shared, headers: HeaderMap, Unary(target): Unary<Target>) -> Reply {
    let path = Caller::of_rpc(&headers, &agent.identity())?.resolve(&target.path);
    blocking(move || {
        let mut entries = Vec::new();
        walk(&path, target.depth, &Accounts::load(), &mut entries).context(path.display())?;
        Ok(Json(json!({"entries": entries})))
    })
    .await
}

/// Depth first, in name order. What vanishes meanwhile is left out.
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

pub(super) async fn make_directory(
    State(agent): Shared,
    headers: HeaderMap,
    Unary(target): Unary<Target>,
) -> Reply {
    let caller = Caller::of_rpc(&headers, &agent.identity())?;
    blocking(move || {
        let path = caller.resolve(&target.path);
        if path.is_dir() {
            return Err(Error::new(
                Code::AlreadyExists,
                format!("directory already exists: {}", path.display()),
            ));
        }
        create_directories(&path, caller.account.ids())?;
        describe(&path)
    })
    .await
}

pub(super) async fn rename(State(agent): Shared, headers: HeaderMap, Unary(request): Unary<Move>) -> Reply {
    let caller = Caller::of_rpc(&headers, &agent.identity())?;
    blocking(move || {
        let (source, destination) = (caller.resolve(&request.source), caller.resolve(&request.destination));
        source.symlink_metadata().context(source.display())?;
        create_directories(destination.parent().unwrap_or(&destination), caller.account.ids())?;
        fs::rename(&source, &destination).context(format!(
            "move {} to {}",
            source.display(),
            destination.display()
        ))?;
        describe(&destination)
    })
    .await
}

pub(super) async fn remove(State(agent): Shared, headers: HeaderMap, Unary(target): Unary<Target>) -> Reply {
    if target.path.is_empty() {
        return Err(Error::invalid("the path to remove is empty"));
    }
    let path = Caller::of_rpc(&headers, &agent.identity())?.resolve(&target.path);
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
