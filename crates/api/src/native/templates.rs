//! Reading templates and snapshots.

use aenv_api_types::{BuildView, Resources};
use aenv_control::{Build, Progress, TemplateQuery};
use aenv_template::split_name;
use aenv_types::{Source, Template};
use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::builds;
use crate::extract::{Query, Segment};
use crate::paging::Paging;
use crate::wire::filter::Searched;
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
    /// The newest build under its name, if that is a later one which has failed or has not finished.
    #[serde(skip_serializing_if = "Option::is_none")]
    later_build: Option<BuildView>,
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
        Self {
            id: id.to_string(),
            names,
            kind,
            created_at,
            resources: shape.into(),
            storage,
            later_build: None,
        }
    }

    /// `builds` are those of some families, newest first.
    fn among(builds: &[Build], template: Template, caller: &Caller) -> Self {
        let newest = builds.iter().find(|build| build.names.iter().any(|name| template.names.contains(name)));
        let later = newest
            .filter(|build| build.created_at > template.created_at && build.progress != Progress::Ready);
        Self {
            later_build: later.map(|build| builds::view(build.clone(), Vec::new())),
            ..Self::of(template, caller)
        }
    }
}

async fn later_builds(caller: &Caller, templates: &[Template]) -> Result<Vec<Build>> {
    let families = templates.iter().filter_map(|it| Some(split_name(it.names.first()?).0));
    let oldest = templates.iter().map(|it| it.created_at).min().unwrap_or_default();
    Ok(caller.builds.since(&Vec::from_iter(families), oldest).await?)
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
#[utoipa::path(get, path = "/aenv/v1/templates", params(Filter, Searched, Paging),
    responses((status = 200, description = "One page", body = Vec<TemplateView>)))]
pub(super) async fn templates(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(searched): Query<Searched>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let query = TemplateQuery {
        only_snapshots: filter.snapshots == Some(true),
        prefix: filter.prefix,
        search: Some(searched.text()?.to_owned()).filter(|text| !text.is_empty()),
        ..TemplateQuery::default()
    };
    let page = paging.templates(&caller, query).await?;
    let builds = later_builds(&caller, &page.items).await?;
    Ok(page.reply(|template| TemplateView::among(&builds, template, &caller)))
}

/// Describe a template or a snapshot, by ID or name
#[utoipa::path(get, path = "/aenv/v1/templates/{id}",
    responses((status = 200, description = "The template", body = TemplateView)))]
pub(super) async fn template(caller: Caller, Segment(name): Segment) -> Result<Json<TemplateView>> {
    let template = caller.templates.find(&name).await?;
    let builds = later_builds(&caller, std::slice::from_ref(&template)).await?;
    Ok(Json(TemplateView::among(&builds, template, &caller)))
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
