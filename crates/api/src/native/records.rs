//! What happened in a sandbox, or in all of a job's.

use std::collections::BTreeMap;

use aenv_api_types::record::{Record, Totals};
use aenv_control::Selector;
use axum::Json;
use axum::response::IntoResponse;
use futures_util::{StreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::extract::{Body, SandboxPath};
use crate::{Caller, Result};

/// Read a sandbox's commands, events and usage, also after it has ended
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/record",
    responses((status = 200, description = "Its record. Asking wakes nothing", body = Record)))]
pub(super) async fn record(caller: Caller, SandboxPath(id): SandboxPath) -> Result<Json<Record>> {
    Ok(Json(caller.sandboxes.record(&id).await?))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Job {
    /// Metadata, all of which must match. It cannot be empty.
    selector: BTreeMap<String, String>,
}

/// Read the record of every sandbox that has some metadata
#[utoipa::path(post, path = "/aenv/v1/records", request_body = Job,
    responses((status = 200, description = "A line for each record, oldest first, and a last line with their `totals`",
        content_type = "application/jsonl")))]
pub(super) async fn job_records(caller: Caller, Body(job): Body<Job>) -> Result<impl IntoResponse> {
    let records = aenv_control::job_records(&caller, &Selector::new(job.selector)?).await?;
    // A failure breaks the reply off before its last line.
    let lines = stream::try_unfold(Some((records.boxed(), Totals::default())), async |state| {
        let Some((mut records, mut totals)) = state else { return anyhow::Ok(None) };
        Ok(Some(match records.next().await.transpose()? {
            Some(record) => {
                totals.add(&record);
                (serde_json::to_string(&record)? + "\n", Some((records, totals)))
            }
            None => (json!({"totals": totals}).to_string() + "\n", None),
        }))
    });
    Ok(([("content-type", "application/jsonl")], axum::body::Body::from_stream(lines)))
}
