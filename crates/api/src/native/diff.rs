//! The files in which two snapshots differ.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};

use aenv_sandbox::{Change, Comparison, Difference};
use aenv_types::{Snapshot, Template};
use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Query, Segment};
use crate::{Caller, Error, Result};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
pub(super) struct Options {
    /// The older one. By default the template that the snapshot's sandbox was created from, with the layers that it added.
    from: Option<String>,
    /// Only this, what is within it, and the directories that lead to it. A link on the way is refused.
    path: Option<String>,
    /// Let a copy of each that has memory run, with no network, until it has written its files out.
    run_copy: Option<bool>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct FileChange {
    /// A backslash is doubled, and a byte that is no UTF-8 is `\xNN`.
    path: String,
    /// `added`, `changed` or `deleted`.
    change: &'static str,
    /// `file`, `directory`, `symlink` or `other`.
    #[serde(rename = "type")]
    file_type: &'static str,
    /// What has changed: some of `type`, `content`, `mode`, `owner` and `attributes`.
    aspects: Vec<&'static str>,
}

/// List the files that a snapshot has added, changed and deleted
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/diff", params(("id" = String, Path), Options),
    responses((status = 200, description = "In the order of their paths", body = Vec<FileChange>)))]
pub(super) async fn diff(
    caller: Caller,
    Segment(name): Segment,
    Query(options): Query<Options>,
) -> Result<Json<Vec<FileChange>>> {
    let path = Path::new("/").join(options.path.unwrap_or_default());
    if path.components().any(|part| part == Component::ParentDir) {
        return Err(Error::invalid("the path has `..` in it: give it from the root"));
    }
    let may_run = options.run_copy == Some(true);
    let template = caller.templates.find(&name).await?;
    let new = readable(&caller, &template, may_run).await?;
    let old = match &options.from {
        Some(name) => readable(&caller, &caller.templates.find(name).await?, may_run).await?,
        None => with_additions(readable(&caller, &base(&caller, &template).await?, may_run).await?, &new),
    };
    let changes = caller.diff(Comparison { old, new, path }).await?;
    Ok(Json(changes.into_iter().map(FileChange::from).collect()))
}

async fn base(caller: &Caller, snapshot: &Template) -> Result<Template> {
    let lacks = |why| Error::invalid(format!("{} {why}: name another to compare it with", snapshot.id));
    let base = snapshot.base.as_ref().ok_or_else(|| lacks("does not say what it was made from"))?;
    caller
        .templates
        .look_up(base.as_str())
        .await?
        .ok_or_else(|| lacks("comes from a template that is deleted"))
}

async fn readable(caller: &Caller, template: &Template, may_run: bool) -> Result<Snapshot> {
    let mut snapshot = caller.templates.manifest(template).await?;
    // Even one that was synced may have written more before it was captured.
    snapshot.memory.iter_mut().for_each(|memory| memory.is_synced &= !may_run);
    if may_run || snapshot.is_whole_on_disk() {
        return Ok(snapshot);
    }
    let message = format!(
        "{} may have files in its memory alone, because its sandbox was paused or stuck, or the store was down: take \
         a snapshot while that runs, or let a copy run to write them out, with runCopy=true (`--run-copy`)",
        template.id
    );
    Err(Error::new(StatusCode::CONFLICT, message))
}

/// As the sandbox of `later` started.
fn with_additions(mut template: Snapshot, later: &Snapshot) -> Snapshot {
    let added = later.image.layers.strip_prefix(&template.image.layers[..]).unwrap_or_default();
    if added.first().is_some_and(|layer| layer.added.is_some()) && template.is_whole_on_disk() {
        template.image.layers.extend_from_slice(added);
    }
    template
}

impl From<Change> for FileChange {
    fn from(Change { path, file_type, difference }: Change) -> Self {
        let (change, aspects) = match difference {
            Difference::Added => ("added", Vec::new()),
            Difference::Deleted => ("deleted", Vec::new()),
            Difference::Changed(aspects) => ("changed", aspects),
        };
        let mut text = String::new();
        for chunk in path.as_os_str().as_bytes().utf8_chunks() {
            text += &chunk.valid().replace('\\', r"\\");
            chunk.invalid().iter().for_each(|byte| _ = write!(text, r"\x{byte:02x}"));
        }
        Self { path: text, change, file_type, aspects }
    }
}
