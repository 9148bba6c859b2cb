//! Snapshots, which to E2B's clients are templates made from sandboxes.

use aenv_catalog::{Source, Template};
use aenv_template::parse_name;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use serde::{Deserialize, Serialize};

use super::listing::Paging;
use super::wire::refuse_unsupported;
use crate::extract::{Body, Query, SandboxId, Segment};
use crate::{Result, Shared};

#[derive(Serialize)]
pub(super) struct SnapshotView {
    #[serde(rename = "snapshotID")]
    id: String,
    names: Vec<String>,
}

impl From<Template> for SnapshotView {
    fn from(template: Template) -> Self {
        Self { id: template.id.to_string(), names: template.names }
    }
}

#[derive(Deserialize)]
pub(super) struct NewSnapshot {
    name: Option<String>,
    memory: Option<bool>,
}

pub(super) async fn create(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(request): Body<NewSnapshot>,
) -> Result<(StatusCode, Json<SnapshotView>)> {
    refuse_unsupported(&[("memory=false", request.memory == Some(false))])?;
    let name = request.name.as_deref().map(parse_name).transpose()?;
    let snapshot = api.sandboxes.checkpoint(&id).await?;
    Ok((StatusCode::CREATED, Json(api.templates.add(name, &snapshot, Source::Sandbox(id)).await?.into())))
}

#[derive(Deserialize)]
pub(super) struct Filter {
    #[serde(rename = "sandboxID")]
    sandbox: Option<String>,
    name: Option<String>,
}

pub(super) async fn list(
    State(api): Shared,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let name = filter.name.as_deref().map(parse_name).transpose()?;
    let mut snapshots = api.templates.list().await?;
    snapshots.retain(|template| match &template.source {
        Source::Sandbox(origin) => {
            filter.sandbox.as_ref().is_none_or(|wanted| wanted == origin.as_str())
                && name.as_ref().is_none_or(|wanted| template.names.contains(wanted))
        }
        Source::Image => false,
    });
    paging.page(snapshots, |template| (template.created_at, &template.id), SnapshotView::from)
}

pub(super) async fn delete(State(api): Shared, Segment(id_or_name): Segment) -> Result<StatusCode> {
    api.templates.delete(&id_or_name).await?;
    Ok(StatusCode::NO_CONTENT)
}
