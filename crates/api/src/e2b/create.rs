//! Routes that make sandboxes.

use aenv_control::Call;
use aenv_machine::PhaseTimer;
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Body, Buffered, SandboxPath, parse_json};
use crate::idempotency::KeyHeader;
use crate::wire::create::{CreatedView, NewSandbox, create_and_reply};
use crate::wire::options::{V2_TIMEOUT, Version, seconds};
use crate::wire::sandbox::SandboxView;
use crate::{Caller, Error, Result};

/// Create a sandbox, by default for 300 seconds
#[utoipa::path(post, path = "/v2/sandboxes", params(KeyHeader), request_body = NewSandbox,
    responses((status = 201, description = "It runs, and its agent answers", body = CreatedView)))]
pub(super) async fn create(caller: Caller, Buffered(call): Buffered) -> Result<Response> {
    create_for(&caller, call, Version::V2).await
}

/// Create a sandbox, by default for 15 seconds
#[utoipa::path(post, path = "/sandboxes", params(KeyHeader), request_body = NewSandbox,
    responses((status = 201, description = "It runs, and its agent answers", body = CreatedView)))]
pub(super) async fn create_v1(caller: Caller, Buffered(call): Buffered) -> Result<Response> {
    create_for(&caller, call, Version::V1).await
}

async fn create_for(caller: &Caller, call: Call, version: Version) -> Result<Response> {
    create_and_reply(caller, parse_json::<NewSandbox>(call.body())?.parse(version, caller)?, call).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Fork {
    /// In seconds; by default 300.
    timeout: Option<u32>,
    #[schema(minimum = 1, maximum = 256)]
    count: Option<usize>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) enum Child {
    Sandbox(Box<SandboxView>),
    Error(Error),
}

/// Start copies of a sandbox, running or paused
#[utoipa::path(post, path = "/sandboxes/{id}/fork", params(KeyHeader), request_body = Fork,
    responses((status = 201, description = "Each copy, or why it failed", body = Vec<Child>)))]
pub(super) async fn fork(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<Fork>,
) -> Result<Response> {
    // E2B's schema says 15 seconds, which is over before a caller has looked at sixteen children.
    let timeout = seconds(request.timeout.unwrap_or(V2_TIMEOUT));
    let timer = &mut PhaseTimer::start();
    let children = aenv_control::fork(&caller, &id, request.count.unwrap_or(1), timeout, timer).await?;
    let has_worked = children.iter().any(|child| child.is_ok());
    let views = children.into_iter().map(|child| match child {
        Ok(sandbox) => Child::Sandbox(Box::new(SandboxView::detailed(sandbox, caller.domain()))),
        Err(error) => Child::Error(error.into()),
    });
    let reply = (StatusCode::CREATED, Json(views.collect::<Vec<_>>()));
    Ok(if has_worked { caller.timed("fork", timer, reply) } else { reply.into_response() })
}
