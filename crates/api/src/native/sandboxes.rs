//! What E2B's routes lack for sandboxes: those that have ended, rollback, mounts, the idle policy and lineage.

use aenv_api_types::{NewMount, Tree};
use aenv_machine::PhaseTimer;
use aenv_sandbox::IdleState;
use aenv_types::State;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Body, Query, SandboxPath};
use crate::wire::options::idle;
use crate::wire::sandbox::{ListedSandbox, SandboxView};
use crate::{Caller, Error, Result};

/// Describe a sandbox, and why it ended if it has
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}",
    responses((status = 200, description = "The sandbox", body = ListedSandbox)))]
pub(super) async fn describe_any(
    caller: Caller,
    SandboxPath(id): SandboxPath,
) -> Result<Json<ListedSandbox>> {
    Ok(Json(match caller.sandboxes.get(&id).await {
        Ok(sandbox) => sandbox.into(),
        Err(error) => caller.records.ended_sandbox(&id).await?.ok_or(error)?.into(),
    }))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Rollback {
    /// The ID or name of any snapshot or template that fits the sandbox's size.
    #[serde(rename = "snapshotID")]
    snapshot: String,
}

/// Put a sandbox back to a snapshot, in place
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/rollback", request_body = Rollback,
    responses((status = 200, description = "It has the same ID, tokens, settings, deadline and state", body = SandboxView)))]
pub(super) async fn roll_back(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<Rollback>,
) -> Result<Response> {
    let timer = &mut PhaseTimer::start();
    let sandbox = aenv_control::roll_back(&caller, &id, &request.snapshot, timer).await?;
    Ok(caller.timed("rollback", timer, Json(SandboxView::detailed(sandbox, caller.domain()))))
}

/// Add an image's files to a sandbox, at a path
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/mounts", request_body = NewMount,
    responses((status = 204, description = "They are there, and stay with its snapshots and forks")))]
pub(super) async fn mount(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(NewMount { image, path }): Body<NewMount>,
) -> Result<StatusCode> {
    if !path.starts_with('/') {
        return Err(Error::invalid(format!("the path {path:?} is relative: give it from the root")));
    }
    aenv_control::mount(&caller, &id, &format!("{image}:{path}")).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewIdle {
    /// With null, it never sleeps for being idle.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required, minimum = 1)]
    idle_seconds: Option<u32>,
}

/// Set how long a sandbox must be idle before it sleeps
#[utoipa::path(put, path = "/aenv/v1/sandboxes/{id}/idle", request_body = NewIdle,
    responses((status = 204, description = "It is set")))]
pub(super) async fn set_idle(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<NewIdle>,
) -> Result<StatusCode> {
    caller.sandboxes.set_idle(&id, idle(request.idle_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct IdleView {
    idle_seconds: Option<u64>,
    asleep: bool,
    /// When a sandbox that is asleep will be woken for a timer of one of its processes.
    wakes_at: Option<Timestamp>,
    /// What keeps a sandbox that has a VM from sleeping. With null, it sleeps once its idle time has passed.
    awake_because: Option<String>,
}

/// Tell whether a sandbox sleeps, and why it does not
#[utoipa::path(get, path = "/aenv/v1/sandboxes/{id}/idle",
    responses((status = 200, description = "What a second's watching shows. Asking wakes nothing", body = IdleView)))]
pub(super) async fn idle_state(caller: Caller, SandboxPath(id): SandboxPath) -> Result<Json<IdleView>> {
    let IdleState { sandbox, awake_because } = caller.sandboxes.idle_state(&id).await?;
    Ok(Json(IdleView {
        idle_seconds: sandbox.settings.idle.map(|time| time.as_secs()),
        asleep: matches!(sandbox.state, State::Asleep { .. }),
        wakes_at: sandbox.wakes_at(),
        awake_because,
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Subject {
    /// A sandbox or a snapshot, for its whole lineage, or a template. By default all that exist, with their ancestors.
    of: Option<String>,
}

/// Show what sandboxes and snapshots come from
#[utoipa::path(get, path = "/aenv/v1/tree", params(Subject),
    responses((status = 200, description = "The lineage", body = Tree)))]
pub(super) async fn tree(caller: Caller, Query(Subject { of }): Query<Subject>) -> Result<Json<Tree>> {
    Ok(Json(aenv_control::lineage(&caller, of.as_deref()).await?))
}
