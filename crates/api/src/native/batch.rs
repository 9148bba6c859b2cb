//! One call for all the sandboxes of a job.

use std::collections::BTreeMap;

use aenv_control::{BatchAction, Selector};
use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::Body;
use crate::wire::options::{keep, seconds};
use crate::{Caller, Error, Result};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Batch {
    action: Action,
    /// Metadata, all of which must match. It cannot be empty.
    selector: BTreeMap<String, String>,
    /// For a resume, in seconds; by default the time that each had left. A sandbox that runs is kept running for at least as long.
    timeout: Option<u32>,
    /// If false, a pause keeps only the disk, and a resume uses only that.
    memory: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
enum Action {
    Pause,
    Resume,
    Delete,
}

#[derive(Serialize, ToSchema)]
pub(super) struct BatchResult {
    #[serde(rename = "sandboxID")]
    id: String,
    /// `done`, `unchanged` if it was so already, or `failed`.
    result: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// Pause, resume or delete every sandbox that has some metadata; deleting also takes its unnamed snapshots
#[utoipa::path(post, path = "/aenv/v1/batch", request_body = Batch,
    responses((status = 200, description = "The result for each, oldest first", body = Vec<BatchResult>)))]
pub(super) async fn batch(caller: Caller, Body(batch): Body<Batch>) -> Result<Json<Vec<BatchResult>>> {
    let action = match batch.action {
        Action::Pause => BatchAction::Pause(keep(batch.memory)),
        Action::Resume => BatchAction::Resume(batch.timeout.map(seconds), keep(batch.memory)),
        Action::Delete => BatchAction::Delete,
    };
    let outcomes = aenv_control::batch(&caller, Selector::new(batch.selector)?, action).await?;
    let results = outcomes.into_iter().map(|(id, outcome)| {
        let (result, error) = match outcome {
            Ok(true) => ("done", None),
            Ok(false) => ("unchanged", None),
            Err(error) => ("failed", Some(Error::from(error).bare())),
        };
        BatchResult { id: id.to_string(), result, error }
    });
    Ok(Json(results.collect()))
}
