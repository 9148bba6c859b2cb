//! Snapshots, which to E2B's clients are templates made from sandboxes.

use std::num::NonZeroU32;

use aenv_control::{TemplateQuery, snapshot};
use aenv_machine::PhaseTimer;
use aenv_template::parse_name;
use aenv_types::Template;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Body, Query, SandboxPath};
use crate::idempotency::KeyHeader;
use crate::paging::Paging;
use crate::wire::options::{keep, seconds};
use crate::wire::template::Storage;
use crate::{Caller, Result};

#[derive(Serialize, ToSchema)]
pub(super) struct SnapshotView {
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
    #[serde(flatten)]
    storage: Storage,
}

impl SnapshotView {
    fn of(template: Template, caller: &Caller) -> Self {
        Self { storage: Storage::of(&template, caller), id: template.id.to_string(), names: template.names }
    }
}

#[derive(Deserialize, ToSchema)]
pub(super) struct NewSnapshot {
    name: Option<String>,
    /// If false, only the disk is kept, and its sandboxes start with no process.
    memory: Option<bool>,
    /// Delete it after this many seconds.
    #[serde(rename = "ttlSeconds")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    lifetime: Option<NonZeroU32>,
}

/// Keep a sandbox's state as a template
#[utoipa::path(post, path = "/sandboxes/{id}/snapshots", params(KeyHeader), request_body = NewSnapshot,
    responses((status = 201, description = "The snapshot; the sandbox runs on", body = SnapshotView)))]
pub(super) async fn create_snapshot(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<NewSnapshot>,
) -> Result<Response> {
    let timer = &mut PhaseTimer::start();
    let lifetime = request.lifetime.map(|time| seconds(time.get()));
    let template =
        snapshot(&caller, &id, request.name.as_deref(), keep(request.memory), lifetime, timer).await?;
    let view = Json(SnapshotView::of(template, &caller));
    Ok(caller.timed("snapshot", timer, (StatusCode::CREATED, view)))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

/// List snapshots
#[utoipa::path(get, path = "/snapshots", params(Filter, Paging),
    responses((status = 200, description = "One page", body = Vec<SnapshotView>)))]
pub(super) async fn list_snapshots(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let name = filter.name.as_deref().map(parse_name).transpose()?;
    let query =
        TemplateQuery { only_snapshots: true, sandbox: filter.sandbox, name, ..TemplateQuery::default() };
    Ok(paging.templates(&caller, query).await?.reply(|template| SnapshotView::of(template, &caller)))
}
