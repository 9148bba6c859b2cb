//! The files in which two snapshots differ.

use aenv_control::DiffRequest;
use axum::Json;
use axum::response::IntoResponse;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::extract::{Query, Segment};
use crate::wire::changes::FileChange;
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

impl Options {
    fn request<'a>(&'a self, new: &'a str) -> DiffRequest<'a> {
        let path = self.path.as_deref().unwrap_or_default();
        DiffRequest { old: self.from.as_deref(), new, path, may_run: self.run_copy == Some(true) }
    }
}

/// List the files that a snapshot has added, changed and deleted
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/diff", params(Options),
    responses((status = 200, description = "In the order of their paths", body = Vec<FileChange>)))]
pub(super) async fn diff(
    caller: Caller,
    Segment(name): Segment,
    Query(options): Query<Options>,
) -> Result<Json<Vec<FileChange>>> {
    let changes = aenv_control::diff(&caller, options.request(&name)).await?;
    Ok(Json(changes.iter().map(|change| FileChange::of(change, None)).collect()))
}

/// Read a snapshot's changes as a patch that `git apply` takes
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/patch", params(Options),
    responses((status = 200, description = "Its paths start from `path`", content_type = "text/x-diff")))]
pub(super) async fn patch(
    caller: Caller,
    Segment(name): Segment,
    Query(options): Query<Options>,
) -> Result<impl IntoResponse> {
    Ok(([("content-type", "text/x-diff")], aenv_control::patch(&caller, options.request(&name)).await?))
}
