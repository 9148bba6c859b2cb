//! A container's files: copying them in and out, and listing what has changed.

use std::collections::BTreeMap;
use std::path::Path;

use aenv_control::containers::{self, Container, Guest};
use aenv_guest_protocol::container::{Action, PACK_PATH, PathStat, STAT_PATH, UNPACK_PATH};
use aenv_machine::{Change, Difference};
use axum::Json;
use axum::body::Body;
use axum::response::IntoResponse;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::inspect::time_text;
use super::request::{Named, Parameters, not_found};
use crate::extract::chunks;
use crate::{Caller, Error, Result};

const STAT_HEADER: &str = "x-docker-container-path-stat";

/// Returns the guest, with the container's volumes mounted, and what is at the request's path.
async fn locate<'a>(
    caller: &Caller,
    container: &Container,
    parameters: &'a Parameters,
) -> Result<(Guest, &'a str, String)> {
    let path =
        parameters.text("path").ok_or_else(|| Error::invalid("bad parameter: path cannot be empty"))?;
    let guest = Guest::of(caller, container).await?;
    if container.is_stopped() {
        guest.act(&Action::Prepare(container.record.spec.clone().into())).await?;
    }
    let PathStat { name, size, mode, modified, target } = match guest.ask(STAT_PATH, &path).await {
        Err(aenv_control::Error::NotFound(_)) => {
            return Err(not_found(format!(
                "Could not find the file {path} in container {}",
                parameters.segment("name")
            )));
        }
        outcome => outcome?,
    };
    let stat = json!({"name": name, "size": size, "mode": go_mode(mode), "mtime": time_text(Some(modified)), "linkTarget": target});
    Ok((guest, path, BASE64_STANDARD.encode(stat.to_string())))
}

/// Go has bits of its own for a file's type and for the set-ID and sticky bits.
fn go_mode(mode: u32) -> u32 {
    let kind = match mode & 0o170_000 {
        0o040_000 => 1 << 31,
        0o120_000 => 1 << 27,
        0o060_000 => 1 << 26,
        0o020_000 => 1 << 26 | 1 << 21,
        0o010_000 => 1 << 25,
        0o140_000 => 1 << 24,
        _ => 0,
    };
    kind | (mode & 0o6000) << 12 | (mode & 0o1000) << 11 | mode & 0o777
}

pub(super) async fn head(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<impl IntoResponse> {
    Ok([(STAT_HEADER, locate(&caller, &container, &parameters).await?.2)])
}

pub(super) async fn get(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<impl IntoResponse> {
    let (guest, path, stat) = locate(&caller, &container, &parameters).await?;
    Ok((
        [(STAT_HEADER, stat), ("content-type", "application/x-tar".into())],
        guest.download(PACK_PATH, &path).await?,
    ))
}

pub(super) async fn put(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
    tar: Body,
) -> Result<()> {
    let (guest, path, _) = locate(&caller, &container, &parameters).await?;
    let spec = &container.record.spec;
    if spec.is_read_only
        && !spec.mounts.iter().any(|mount| Path::new("/").join(path).starts_with(&mount.target))
    {
        return Err(Error::invalid("container rootfs is marked read-only"));
    }
    let may_change_type = if parameters.flag("noOverwriteDirNonDir") { "false" } else { "true" };
    let mut query = vec![("path", path), ("may_change_type", may_change_type)];
    if parameters.flag("copyUIDGID") && !spec.program.user.is_empty() {
        query.push(("owner", &spec.program.user));
    }
    Ok(guest.upload(UNPACK_PATH, &query, Body::from_stream(chunks(tar))).await?)
}

/// As under Docker, the directories that lead to a change have changed too.
pub(super) async fn changes(caller: Caller, Named(container): Named) -> Result<Json<Option<Vec<Value>>>> {
    const CHANGED: u8 = 0;
    let changes = containers::diff(&caller, &container).await?;
    let mut kinds = BTreeMap::new();
    let mut deleted = None;
    for Change { path, difference, .. } in &changes {
        let is_ours =
            ["/etc/hostname", "/etc/hosts", "/etc/resolv.conf"].iter().any(|ours| path.starts_with(ours));
        if is_ours || deleted.is_some_and(|parent| path.starts_with(parent)) {
            continue;
        }
        let kind = match difference {
            Difference::Changed(_) => CHANGED,
            Difference::Added => 1,
            Difference::Deleted => {
                deleted = Some(path);
                2
            }
        };
        kinds.insert(path.as_path(), kind);
        path.ancestors().for_each(|parent| _ = kinds.entry(parent).or_insert(CHANGED));
    }
    kinds.remove(Path::new("/"));
    let views = Vec::from_iter(
        kinds.iter().map(|(path, kind)| json!({"Path": path.to_string_lossy(), "Kind": kind})),
    );
    Ok(Json(Some(views).filter(|views| !views.is_empty())))
}
