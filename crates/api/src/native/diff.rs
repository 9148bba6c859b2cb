//! The files in which two snapshots differ.

use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use aenv_machine::{Change, Difference};
use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Query, Segment};
use crate::{Caller, Result};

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
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/diff", params(Options),
    responses((status = 200, description = "In the order of their paths", body = Vec<FileChange>)))]
pub(super) async fn diff(
    caller: Caller,
    Segment(name): Segment,
    Query(options): Query<Options>,
) -> Result<Json<Vec<FileChange>>> {
    let path = options.path.unwrap_or_default();
    let may_run = options.run_copy == Some(true);
    let changes = aenv_control::diff(&caller, options.from.as_deref(), &name, &path, may_run).await?;
    Ok(Json(changes.into_iter().map(FileChange::from).collect()))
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
