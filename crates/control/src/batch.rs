//! Pausing, resuming or deleting all the sandboxes of a job, each on its own node.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_catalog::Window;
use aenv_machine::PhaseTimer;
use aenv_sandbox::Error::{Conflict, Ended, Interrupted, NotFound, Refused};
use aenv_sandbox::Refusal;
use aenv_types::{Keep, Sandbox, SandboxId};
use axum::http::{Method, StatusCode};
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::{Call, Error, ProjectControl, Reply, Result, Target, detached, dispatch};

const SANDBOXES_AT_ONCE: usize = 32;

#[derive(Clone, Copy)]
pub enum BatchAction {
    Pause(Keep),
    Resume(Duration, Keep),
    Delete,
}

/// Applies `action` to every sandbox whose metadata includes all of `selector`. Returns, for each and oldest first,
/// whether that changed it.
pub async fn batch(
    project: &ProjectControl,
    selector: &BTreeMap<String, String>,
    action: BatchAction,
) -> Result<Vec<(SandboxId, Result<bool>)>> {
    if selector.is_empty() {
        let message = "the selector is empty, and would match every sandbox: name some metadata";
        return Err(Error::Invalid(message.into()));
    }
    let matches = |sandbox: &Sandbox| {
        selector.iter().all(|(key, value)| sandbox.settings.metadata.get(key) == Some(value))
    };
    let all = Window { oldest_first: true, after: None, limit: u32::MAX };
    let ids: Vec<_> =
        project.records.sandboxes(all, None, matches).await?.into_iter().map(|it| it.id).collect();

    // A client that hangs up must not leave half of a job done.
    let project = project.clone();
    detached(async move {
        let apply = async |id: SandboxId| (id.clone(), apply(&project, &id, action).await);
        Ok(stream::iter(ids).map(apply).buffered(SANDBOXES_AT_ONCE).collect().await)
    })
    .await
}

async fn apply(project: &ProjectControl, id: &SandboxId, action: BatchAction) -> Result<bool> {
    let (call, status_if_unchanged) = remote_call(id, action)?;
    let target = Target::Sandbox { id: id.clone(), may_wake: !matches!(action, BatchAction::Delete) };
    let (head, body) = match dispatch(project, &target, &call, || apply_here(project, id, action)).await? {
        Reply::Done(has_changed) => return Ok(has_changed),
        Reply::Answered(response) => response.into_parts(),
    };
    let body = axum::body::to_bytes(body, usize::MAX).await.map_err(Error::unavailable)?;
    match head.status {
        status if status == status_if_unchanged => Ok(false),
        status if status.is_success() => Ok(true),
        status => Err(Error::remote(status, &body)),
    }
}

async fn apply_here(project: &ProjectControl, id: &SandboxId, action: BatchAction) -> Result<bool> {
    let timings = &project.control.timings;
    let timer = &mut PhaseTimer::start();
    match action {
        BatchAction::Pause(keep) => match project.sandboxes.pause(id, keep, timer).await {
            Ok(()) => timings.record("pause", timer),
            Err(Refused(_, why)) if !matches!(why, Refusal::Paused) => return Ok(false),
            Err(Conflict(_)) => return Ok(false),
            Err(error) => return Err(error.into()),
        },
        BatchAction::Resume(timeout, keep) => {
            if !project.sandboxes.connect(id, timeout, keep, timer).await?.was_restored {
                return Ok(false);
            }
            timings.record("resume", timer);
        }
        BatchAction::Delete => match project.sandboxes.kill(id).await {
            Err(NotFound(_) | Ended(..) | Interrupted(_)) => return Ok(false),
            outcome => outcome?,
        },
    }
    Ok(true)
}

/// The request for a sandbox that another node or process has, and the status which says that it changed nothing.
/// It uses the public routes, because those are the ones that every version of the other node serves.
fn remote_call(id: &SandboxId, action: BatchAction) -> Result<(Call, StatusCode)> {
    let (method, path, body, status_if_unchanged) = match action {
        BatchAction::Pause(keep) => {
            let body = json!({"memory": keep == Keep::Everything});
            (Method::POST, format!("/sandboxes/{id}/pause"), body, StatusCode::CONFLICT)
        }
        BatchAction::Resume(timeout, keep) => {
            let body = json!({"timeout": timeout.as_secs(), "memory": keep == Keep::Everything});
            (Method::POST, format!("/v2/sandboxes/{id}/connect"), body, StatusCode::OK)
        }
        BatchAction::Delete => (Method::DELETE, format!("/sandboxes/{id}"), json!({}), StatusCode::NOT_FOUND),
    };
    let call = axum::http::Request::builder().method(method).uri(path).body(body.to_string().into());
    Ok((call.map_err(Error::internal)?, status_if_unchanged))
}
