//! Pausing, resuming or deleting all the sandboxes of a job, each on its own node.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_catalog::{Fragment, Prefilter, TemplateQuery, Window};
use aenv_machine::PhaseTimer;
use aenv_sandbox::Error::{Conflict, Ended, Interrupted, NotFound, Refused};
use aenv_sandbox::Refusal;
use aenv_types::{Keep, Sandbox, SandboxId};
use axum::http::{Method, StatusCode};
use futures_util::{StreamExt, stream};
use jiff::Timestamp;
use serde_json::json;

use crate::{Call, Error, ProjectControl, Reply, Result, Target, detached, dispatch};

const SANDBOXES_AT_ONCE: usize = 32;
/// For a sandbox that was paused at its deadline.
const TIMEOUT_IF_NONE_IS_LEFT: Duration = Duration::from_secs(3600);

#[derive(Clone, Copy)]
pub enum BatchAction {
    Pause(Keep),
    /// With no time, each runs for as long as it had left.
    Resume(Option<Duration>, Keep),
    Delete,
}

/// The metadata that all sandboxes of a job have.
#[derive(Clone)]
pub struct Selector(BTreeMap<String, String>);

impl Selector {
    pub fn new(pairs: BTreeMap<String, String>) -> Result<Self> {
        let message = "the selector is empty, and would match every sandbox: name some metadata";
        if pairs.is_empty() { Err(Error::Invalid(message.into())) } else { Ok(Self(pairs)) }
    }

    pub(crate) fn prefilter(&self) -> Prefilter {
        Prefilter::default().and(self.0.iter().map(|(key, value)| Fragment::Pair(key, value)))
    }

    pub(crate) fn matches(&self, metadata: &BTreeMap<String, String>) -> bool {
        self.0.iter().all(|(key, value)| metadata.get(key) == Some(value))
    }
}

/// Applies `action` to every sandbox whose metadata includes all of `selector`. Returns, for each and oldest first,
/// whether that changed it. A deletion also takes the job's snapshots that have no name.
pub async fn batch(
    project: &ProjectControl,
    selector: Selector,
    action: BatchAction,
) -> Result<Vec<(SandboxId, Result<bool>)>> {
    let matches = |sandbox: &Sandbox| selector.matches(&sandbox.settings.metadata);
    let all = Window { oldest_first: true, after: None, limit: u32::MAX };
    let ids: Vec<_> = project
        .records
        .sandboxes(all, None, &selector.prefilter(), matches)
        .await?
        .into_iter()
        .map(|it| it.id)
        .collect();

    // A client that hangs up must not leave half of a job done.
    let project = project.clone();
    detached(async move {
        let apply = async |id: SandboxId| (id.clone(), apply(&project, &id, action).await);
        let outcomes = stream::iter(ids).map(apply).buffered(SANDBOXES_AT_ONCE).collect().await;
        if let BatchAction::Delete = action {
            delete_snapshots(&project, &selector).await?;
        }
        Ok(outcomes)
    })
    .await
}

async fn delete_snapshots(project: &ProjectControl, selector: &Selector) -> Result<()> {
    let mut window = Window::newest(1000);
    loop {
        let query =
            TemplateQuery { only_snapshots: true, window: window.clone(), ..TemplateQuery::default() };
        let snapshots = project.templates.list(query).await?;
        let Some(last) = snapshots.last() else { return Ok(()) };
        window.after = Some(TemplateQuery::position_of(last));
        for snapshot in
            snapshots.into_iter().filter(|it| it.names.is_empty() && selector.matches(&it.metadata))
        {
            project.templates.remove(snapshot).await?;
        }
    }
}

async fn apply(project: &ProjectControl, id: &SandboxId, mut action: BatchAction) -> Result<bool> {
    if let BatchAction::Resume(timeout @ None, _) = &mut action {
        let left = project.sandboxes.get(id).await?.time_left(Timestamp::now());
        *timeout = Some(left.unwrap_or(TIMEOUT_IF_NONE_IS_LEFT));
    }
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
    let timer = &mut PhaseTimer::start();
    match action {
        BatchAction::Pause(keep) => match project.sandboxes.pause(id, keep, timer).await {
            Ok(()) => project.note_operation("pause", timer),
            Err(Refused(_, why)) if !matches!(why, Refusal::Paused) => return Ok(false),
            Err(Conflict(_)) => return Ok(false),
            Err(error) => return Err(error.into()),
        },
        BatchAction::Resume(timeout, keep) => {
            if !project.sandboxes.connect(id, timeout.unwrap_or_default(), keep, timer).await?.was_restored {
                return Ok(false);
            }
            project.note_operation("resume", timer);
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
            let seconds = timeout.map(|time| time.as_secs().clamp(1, u32::MAX.into()));
            let body = json!({"timeout": seconds, "memory": keep == Keep::Everything});
            (Method::POST, format!("/v2/sandboxes/{id}/connect"), body, StatusCode::OK)
        }
        BatchAction::Delete => (Method::DELETE, format!("/sandboxes/{id}"), json!({}), StatusCode::NOT_FOUND),
    };
    let call = axum::http::Request::builder().method(method).uri(path).body(body.to_string().into());
    Ok((call.map_err(Error::internal)?, status_if_unchanged))
}
