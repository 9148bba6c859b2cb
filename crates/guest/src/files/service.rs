//! The unary calls of `filesystem.Filesystem`.

use std::path::Path;
use std::{fs, io};

use aenv_guest_protocol::connect::Code;
use axum::extract::State;
use axum::http::HeaderMap;
use axum::routing::{MethodRouter, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::entry::Entry;
use crate::account::Accounts;
use crate::agent::Agent;
use crate::caller::Caller;
use crate::error::Context;
use crate::os::create_directories;
use crate::rpc::{Error, Result, Unary};

pub(super) fn routes() -> Router<Agent> {
    Router::new()
        .route("/filesystem.Filesystem/Stat", call(stat))
        .route("/filesystem.Filesystem/ListDir", call(list))
        .route("/filesystem.Filesystem/MakeDir", call(make_directory))
        .route("/filesystem.Filesystem/Move", call(rename))
        .route("/filesystem.Filesystem/Remove", call(remove))
}

/// A route that finds the request's caller, and then runs `work` on a thread that may block.
fn call<T: DeserializeOwned + Send + 'static>(work: fn(&Caller, T) -> Result<Value>) -> MethodRouter<Agent> {
    post(move |State(agent): State<Agent>, headers: HeaderMap, Unary(request): Unary<T>| async move {
        Caller::of_rpc(&agent, &headers, None)?.blocking(move |caller| work(caller, request)).await.map(Json)
    })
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

fn describe(path: &Path) -> Result<Value> {
    Ok(json!({"entry": Entry::of(path, &Accounts::load())?}))
}

fn stat(caller: &Caller, target: Target) -> Result<Value> {
    describe(&caller.resolve(&target.path))
}

fn list(caller: &Caller, target: Target) -> Result<Value> {
    let path = caller.resolve(&target.path);
    let mut entries = Vec::new();
    walk(&path, target.depth, &Accounts::load(), &mut entries).context(path.display())?;
    Ok(json!({"entries": entries}))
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

fn make_directory(caller: &Caller, target: Target) -> Result<Value> {
    let path = caller.resolve(&target.path);
    if path.is_dir() {
        return Err(Error::new(Code::AlreadyExists, format!("directory already exists: {}", path.display())));
    }
    create_directories(&path, caller.account.ids())?;
    describe(&path)
}

fn rename(caller: &Caller, request: Move) -> Result<Value> {
    let source = caller.resolve(&request.source);
    let destination = caller.resolve(&request.destination);
    source.symlink_metadata().context(source.display())?;
    create_directories(destination.parent().unwrap_or(&destination), caller.account.ids())?;
    let step = format!("move {} to {}", source.display(), destination.display());
    fs::rename(&source, &destination).context(step)?;
    describe(&destination)
}

fn remove(caller: &Caller, target: Target) -> Result<Value> {
    if target.path.is_empty() {
        return Err(Error::invalid("the path to remove is empty"));
    }
    let path = caller.resolve(&target.path);
    let is_directory = path.symlink_metadata().is_ok_and(|metadata| metadata.is_dir());
    let removed = if is_directory { fs::remove_dir_all(&path) } else { fs::remove_file(&path) };
    ignore_missing(removed).context(path.display())?;
    Ok(json!({}))
}

fn ignore_missing(outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })
}
