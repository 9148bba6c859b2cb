//! Routes that act on one sandbox.

use aenv_api_types::Resources;
use aenv_control::{Call, Resume};
use aenv_machine::PhaseTimer;
use aenv_types::SandboxId;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::extract::{Body, Buffered, SandboxPath, parse_json};
use crate::wire::network::NetworkUpdate;
use crate::wire::options::{V1_TIMEOUT, V2_TIMEOUT, keep, retention, seconds};
use crate::wire::sandbox::SandboxView;
use crate::{Caller, Result};

/// Describe a sandbox
#[utoipa::path(get, path = "/sandboxes/{id}",
    responses((status = 200, description = "The sandbox", body = SandboxView)))]
pub(super) async fn describe(caller: Caller, SandboxPath(id): SandboxPath) -> Result<Json<SandboxView>> {
    Ok(Json(SandboxView::with_rules(caller.sandboxes.get(&id).await?, &caller)))
}

/// End a sandbox, running or paused
#[utoipa::path(delete, path = "/sandboxes/{id}", responses((status = 204, description = "It is gone")))]
pub(super) async fn kill(caller: Caller, SandboxPath(id): SandboxPath) -> Result<StatusCode> {
    caller.sandboxes.kill(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Connect {
    /// In seconds. The deadline only ever moves away. Without it, a paused sandbox keeps at least the time that it had left.
    timeout: Option<u32>,
    /// If false, a paused sandbox starts from its disk alone.
    memory: Option<bool>,
    /// Whether it pauses at its deadline from now on, instead of ending.
    auto_pause: Option<bool>,
    #[serde(flatten)]
    resources: Resources,
}

async fn connect_with(
    caller: &Caller,
    id: &SandboxId,
    call: Call,
    default_timeout: u32,
    must_be_paused: bool,
) -> Result<Response> {
    let request: Connect = parse_json(call.body())?;
    let timeout = seconds(request.timeout.unwrap_or(default_timeout));
    let options = Resume {
        timeout,
        keeps_time_left: request.timeout.is_none(),
        keep: keep(request.memory),
        must_be_paused,
        resources: request.resources,
        auto_pause: request.auto_pause,
    };
    Ok(aenv_control::resume(caller, id, options, call).await?.respond(|(connected, timer)| {
        let view = Json(SandboxView::detailed(connected.sandbox, caller.domain()));
        match connected.was_restored {
            true => caller.timed("resume", &timer, (StatusCode::CREATED, view)),
            false => view.into_response(),
        }
    }))
}

/// Resume a sandbox if it is paused, and keep it running, by default for 300 seconds
#[utoipa::path(post, path = "/v2/sandboxes/{id}/connect", request_body = Connect,
    responses((status = 200, description = "It was running", body = SandboxView),
        (status = 201, description = "It was resumed", body = SandboxView)))]
pub(super) async fn connect(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Buffered(call): Buffered,
) -> Result<Response> {
    connect_with(&caller, &id, call, V2_TIMEOUT, false).await
}

/// Resume a sandbox if it is paused, and keep it running, by default for 15 seconds
#[utoipa::path(post, path = "/sandboxes/{id}/connect", request_body = Connect,
    responses((status = 200, description = "It was running", body = SandboxView),
        (status = 201, description = "It was resumed", body = SandboxView)))]
pub(super) async fn connect_v1(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Buffered(call): Buffered,
) -> Result<Response> {
    connect_with(&caller, &id, call, V1_TIMEOUT, false).await
}

/// Resume a paused sandbox, by default for 15 seconds
#[utoipa::path(post, path = "/sandboxes/{id}/resume", request_body = Connect,
    responses((status = 201, description = "It was resumed", body = SandboxView)))]
pub(super) async fn resume(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Buffered(call): Buffered,
) -> Result<Response> {
    connect_with(&caller, &id, call, V1_TIMEOUT, true).await
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Pause {
    /// If false, only the disk is kept.
    memory: Option<bool>,
    /// Refuse, with 503, while the agent does not answer.
    require_healthy_guest: Option<bool>,
}

/// Store a sandbox and stop its VM
#[utoipa::path(post, path = "/sandboxes/{id}/pause", request_body = Pause,
    responses((status = 204, description = "It is paused")))]
pub(super) async fn pause(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<Pause>,
) -> Result<Response> {
    if request.require_healthy_guest == Some(true) {
        caller.sandboxes.check_health(&id).await?;
    }
    let timer = &mut PhaseTimer::start();
    caller.sandboxes.pause(&id, keep(request.memory), timer).await?;
    Ok(caller.timed("pause", timer, StatusCode::NO_CONTENT))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct NewTimeout {
    /// In seconds from now.
    timeout: u32,
}

/// Move a sandbox's deadline, closer or away
#[utoipa::path(post, path = "/sandboxes/{id}/timeout", request_body = NewTimeout,
    responses((status = 204, description = "It is set")))]
pub(super) async fn set_timeout(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<NewTimeout>,
) -> Result<StatusCode> {
    caller.sandboxes.set_timeout(&id, seconds(request.timeout)).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Refresh {
    /// In seconds from now; by default 15.
    duration: Option<u32>,
}

/// Keep a sandbox running for at least some time
#[utoipa::path(post, path = "/sandboxes/{id}/refreshes", request_body = Refresh,
    responses((status = 204, description = "It is set")))]
pub(super) async fn refresh(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<Refresh>,
) -> Result<StatusCode> {
    caller.sandboxes.extend(&id, seconds(request.duration.unwrap_or(V1_TIMEOUT))).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct NewRetention {
    /// Null keeps it for ever.
    #[serde(deserialize_with = "Option::deserialize")]
    #[schema(required, minimum = 1)]
    paused_retention_seconds: Option<u32>,
}

/// Set how long a sandbox may stay paused before it is deleted
#[utoipa::path(put, path = "/sandboxes/{id}/paused-retention", request_body = NewRetention,
    responses((status = 204, description = "It is set, and its clock starts again")))]
pub(super) async fn set_retention(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<NewRetention>,
) -> Result<StatusCode> {
    caller.sandboxes.set_retention(&id, retention(request.paused_retention_seconds)?).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Replace all of a sandbox's egress rules
#[utoipa::path(put, path = "/sandboxes/{id}/network", request_body = NetworkUpdate,
    responses((status = 204, description = "They hold, and the connections that they forbid are cut")))]
pub(super) async fn set_network(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<NetworkUpdate>,
) -> Result<StatusCode> {
    let egress = request.parse(&|secret| caller.encrypt(secret))?;
    caller.check_egress(&egress.rules).await?;
    caller.sandboxes.set_egress(&id, egress).await?;
    Ok(StatusCode::NO_CONTENT)
}
