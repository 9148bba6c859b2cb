//! `aenv upload` and `aenv download`.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use aenv_guest_protocol::archive::{self, Unpacker};
use aenv_sync::blocking;
use anyhow::{Context, Result};
use futures_util::{StreamExt, TryStreamExt};
use reqwest::Method;

use crate::agent::Agent;
use crate::cli::Transfer;
use crate::connection::Connection;
use crate::output::as_text;
use crate::progress;

pub(super) async fn upload(server: &Connection, request: Transfer) -> Result<()> {
    let source = archive::resolve(request.source.as_ref()).context("cannot read the source")?;
    let agent = Agent::of(server, &request.sandbox).await?;

    let bar = progress::bytes("Uploading", Some(size(&source)));
    let body = archive::stream(source).map_err(|error| io::Error::other(format!("cannot read {error}")));
    let query = [
        ("path", Some(request.destination.as_str())),
        ("name", name(&request.source)),
        ("username", request.user.as_deref()),
        ("service", request.service.as_deref()),
    ];
    server.upload(agent.request(Method::PUT, archive::PATH).query(&query), body.boxed(), &bar).await
}

pub(super) async fn download(server: &Connection, request: Transfer) -> Result<()> {
    let agent = Agent::of(server, &request.sandbox).await?;
    let query = [
        ("path", Some(&request.source)),
        ("username", request.user.as_ref()),
        ("service", request.service.as_ref()),
    ];
    let response = server.send(agent.request(Method::GET, archive::PATH).query(&query)).await?;

    let destination = Path::new(&request.destination);
    let parent = destination.parent().filter(|_| !request.destination.ends_with('/')).unwrap_or(destination);
    std::fs::create_dir_all(parent).with_context(|| format!("cannot make {}", parent.display()))?;
    let unpacker =
        Unpacker::untrusted(archive::target_path(destination, name(&request.source).map(OsStr::new)));
    let bar = progress::bytes("Downloading", None);
    let broken = "the transfer broke off: the sandbox stopped, or a file in it changed or cannot be read";
    let input = progress::reader(response, &bar, broken);
    // The file names in an error come from the guest, so they are sanitised.
    let unpacked = blocking(|| unpacker.unpack(input)).await;
    unpacked.map_err(|error| anyhow::Error::msg(as_text(&error.to_string())))
}

/// The name of the copy. As with `cp`, `dir/.` has none, and stands for the directory's content.
fn name(source: &str) -> Option<&str> {
    source.trim_end_matches('/').rsplit('/').next().filter(|name| !matches!(*name, "" | "." | ".." | "~"))
}

/// Estimates the size of the archive, for the progress bar.
fn size(path: &Path) -> u64 {
    match path.symlink_metadata() {
        Ok(file) if file.is_dir() => {
            path.read_dir().into_iter().flatten().flatten().map(|child| size(&child.path())).sum()
        }
        Ok(file) => 512 + file.len().next_multiple_of(512),
        Err(_) => 0,
    }
}
