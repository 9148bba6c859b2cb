//! Reading templates and snapshots.

use aenv_api_types::Resources;
use aenv_control::TemplateQuery;
use aenv_types::{Source, Template};
use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Query, Segment};
use crate::paging::Paging;
use crate::wire::template::Storage;
use crate::{Caller, Result};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct TemplateView {
    #[serde(rename = "templateID")]
    id: String,
    names: Vec<String>,
    kind: &'static str,
    created_at: Timestamp,
    #[serde(flatten)]
    resources: Resources,
    #[serde(flatten)]
    storage: Storage,
}

impl TemplateView {
    pub(super) fn of(template: Template, caller: &Caller) -> Self {
        let storage = Storage::of(&template, caller);
        let Template { id, names, source, created_at, shape, .. } = template;
        let kind = match source {
            Source::Image => "image",
            Source::Sandbox(_) => "snapshot",
            Source::Build { .. } => "build",
        };
        Self { id: id.to_string(), names, kind, created_at, resources: shape.into(), storage }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Filter {
    /// What the ID starts with.
    prefix: Option<String>,
    /// Leave out those that were built, or made from images.
    snapshots: Option<bool>,
}

/// List templates and snapshots
#[utoipa::path(get, path = "/aenv/v1/templates", params(Filter, Paging),
    responses((status = 200, description = "One page", body = Vec<TemplateView>)))]
pub(super) async fn templates(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let query = TemplateQuery {
        only_snapshots: filter.snapshots == Some(true),
        prefix: filter.prefix,
        ..TemplateQuery::default()
    };
    Ok(paging.templates(&caller, query).await?.reply(|template| TemplateView::of(template, &caller)))
}

/// Describe a template or a snapshot, by ID or name
#[utoipa::path(get, path = "/aenv/v1/templates/{id}",
    responses((status = 200, description = "The template", body = TemplateView)))]
pub(super) async fn template(caller: Caller, Segment(name): Segment) -> Result<Json<TemplateView>> {
    Ok(Json(TemplateView::of(caller.templates.find(&name).await?, &caller)))
}

/// Read the defaults of a template's commands
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/config",
    responses((status = 200, description = "`Env`, `User`, `WorkingDir`, `Entrypoint` and `Cmd`, as in an OCI image", body = Object)))]
pub(super) async fn image_config(
    caller: Caller,
    Segment(name): Segment,
) -> Result<Json<aenv_image::Settings>> {
    Ok(Json(caller.templates.manifest(&caller.templates.find(&name).await?).await?.image.defaults.into()))
}

/// Read all of a template's files
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/filesystem",
    responses((status = 200, description = "A tar, which breaks off on failure", content_type = "application/x-tar")))]
pub(super) async fn filesystem(caller: Caller, Segment(name): Segment) -> Result<impl IntoResponse> {
    Ok(([("content-type", "application/x-tar")], caller.export(&name).await?))
}
