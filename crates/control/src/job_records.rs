//! The records of all the sandboxes of a job, each from its own node.

use std::collections::BTreeSet;

use aenv_api_types::record::Record;
use aenv_catalog::Window;
use aenv_types::{Ended, Sandbox, SandboxId};
use axum::http::{Request, StatusCode};
use futures_util::{Stream, StreamExt, stream};

use crate::{Error, ProjectControl, Reply, Result, Selector, Target, dispatch};

const RECORDS_AT_ONCE: usize = 8;

/// Oldest first, whether they have ended or not.
pub async fn job_records(
    project: &ProjectControl,
    selector: &Selector,
) -> Result<impl Stream<Item = Result<Record>> + use<>> {
    let all = Window { oldest_first: true, after: None, limit: u32::MAX };
    let matches = |sandbox: &Sandbox| selector.matches(&sandbox.settings.metadata);
    let prefilter = selector.prefilter();
    // The living are read first, so that a sandbox that ends in between is found twice rather than missed.
    let living = project.records.sandboxes(all.clone(), None, &prefilter, matches).await?;
    let ended =
        project.records.ended_sandboxes(all, &prefilter, |ended: &Ended| matches(&ended.sandbox)).await?;
    let sandboxes = living.into_iter().chain(ended.into_iter().map(|ended| ended.sandbox));
    let ids = BTreeSet::from_iter(sandboxes.map(|sandbox| (sandbox.started_at, sandbox.id)));

    let project = project.clone();
    let records = stream::iter(ids).map(move |(_, id)| record(project.clone(), id)).buffered(RECORDS_AT_ONCE);
    Ok(records.filter_map(async |record| record.transpose()))
}

/// Returns `None` if the record has just expired.
async fn record(project: ProjectControl, id: SandboxId) -> Result<Option<Record>> {
    let call = Request::get(format!("/aenv/v1/sandboxes/{id}/record"))
        .body(Default::default())
        .map_err(Error::internal)?;
    let target = Target::Sandbox { id: id.clone(), may_wake: false };
    let read = || async { Ok(project.sandboxes.record(&id).await?) };
    let (head, body) = match dispatch(&project, &target, &call, read).await {
        Ok(Reply::Done(record)) => return Ok(Some(record)),
        Ok(Reply::Answered(response)) => response.into_parts(),
        Err(Error::Sandbox(aenv_sandbox::Error::NotFound(_))) => return Ok(None),
        Err(error) => return Err(error),
    };
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(Error::unavailable)?;
    match head.status {
        StatusCode::OK => serde_json::from_slice(&body).map_err(Error::internal),
        StatusCode::NOT_FOUND => Ok(None),
        status => Err(Error::remote(status, &body)),
    }
}
