//! Our own routes.

pub(crate) mod batch;
pub(crate) mod builds;
pub(crate) mod commands;
mod diff;
pub(crate) mod idle;
pub(crate) mod keys;
pub(crate) mod layers;
pub(crate) mod node;
pub(crate) mod nodes;
pub(crate) mod quotas;
mod sandboxes;
pub(crate) mod tree;

use aenv_catalog::{Source, Template, TemplateQuery};
use aenv_image::{Digest, Recipe, Reference};
use aenv_messages::{Info, LayerStatus, NewImage, Pull, Resources};
use aenv_store::{Added, Shape};
use aenv_template::parse_name;
use axum::Json;
use axum::http::StatusCode;
use axum::middleware::from_fn;
use axum::response::Response;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use crate::extract::{Body, Query, Segment, chunks};
use crate::paging::Paging;
use crate::{Caller, Error, Result, cluster};

/// What is left out of `asked` is as in `default`.
pub(crate) fn shape(asked: Resources, default: Shape) -> Result<Shape> {
    let shape = Shape {
        vcpus: asked.vcpus.unwrap_or(default.vcpus),
        memory_mib: asked.memory_mib.unwrap_or(default.memory_mib),
        disk_mib: asked.disk_mib.unwrap_or(default.disk_mib),
    };
    aenv_sandbox::check_shape(shape)?;
    Ok(shape)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct TemplateView {
    #[serde(rename = "templateID")]
    id: String,
    names: Vec<String>,
    kind: &'static str,
    #[schema(value_type = String, format = DateTime)]
    created_at: Timestamp,
    #[serde(flatten)]
    resources: Resources,
    #[serde(flatten)]
    storage: Storage,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Storage {
    /// Whether it would outlive this host.
    durable: bool,
    /// What it added to the snapshot before it, uncompressed.
    memory_bytes: u64,
    disk_bytes: u64,
}

impl Storage {
    pub(crate) fn of(template: &Template, caller: &Caller) -> Self {
        let Added { memory_bytes, disk_bytes } = template.added;
        Self { durable: caller.templates.is_durable(template), memory_bytes, disk_bytes }
    }
}

impl TemplateView {
    fn of(template: Template, caller: &Caller) -> Self {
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

pub(crate) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(sandboxes::roll_back))
        .routes(routes!(commands::run_once))
        .routes(routes!(idle::set_idle))
        .route_layer(from_fn(cluster::to_owner))
        .routes(routes!(tree::tree))
        .routes(routes!(diff::diff))
        .routes(routes!(info))
        .routes(routes!(quotas::own_quota))
        .routes(routes!(sandboxes::list_all))
        .routes(routes!(sandboxes::describe_any))
        .routes(routes!(templates))
        .routes(routes!(template))
        .routes(routes!(image_config))
        .routes(routes!(filesystem))
        .routes(routes!(pull))
        .routes(routes!(layer_status, upload_layer))
        .routes(routes!(add_image))
        .routes(routes!(builds::build_plan).layer(from_fn(cluster::to_new_builder)))
        .routes(routes!(builds::cancel_build).layer(from_fn(cluster::to_builder)))
        .routes(routes!(builds::follow_build))
}

type Created = Result<(StatusCode, Json<TemplateView>)>;

/// Describe the server
#[utoipa::path(get, path = "/aenv/v1/info",
    responses((status = 200, description = "Its version, VMM and disk export", body = Info)))]
async fn info(caller: Caller) -> Json<Info> {
    Json(caller.info().clone())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Filter {
    /// What the ID starts with.
    prefix: Option<String>,
    /// Leave out those that were built, or made from images.
    snapshots: Option<bool>,
}

/// List templates and snapshots
#[utoipa::path(get, path = "/aenv/v1/templates", params(Filter, Paging),
    responses((status = 200, description = "One page", body = Vec<TemplateView>,
        headers(("X-Next-Token" = String, description = "Absent on the last page")))))]
async fn templates(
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
#[utoipa::path(get, path = "/aenv/v1/templates/{id}", params(("id" = String, Path)),
    responses((status = 200, description = "The template", body = TemplateView)))]
async fn template(caller: Caller, Segment(name): Segment) -> Result<Json<TemplateView>> {
    Ok(Json(TemplateView::of(caller.templates.find(&name).await?, &caller)))
}

/// Read the defaults of a template's commands
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/config", params(("id" = String, Path)),
    responses((status = 200, description = "`Env`, `User`, `WorkingDir`, `Entrypoint` and `Cmd`, as in an OCI image", body = Object)))]
async fn image_config(caller: Caller, Segment(name): Segment) -> Result<Json<aenv_image::Settings>> {
    Ok(Json(caller.templates.manifest(&caller.templates.find(&name).await?).await?.image.defaults.into()))
}

/// Read all of a template's files
#[utoipa::path(get, path = "/aenv/v1/templates/{id}/filesystem", params(("id" = String, Path)),
    responses((status = 200, description = "A tar, which breaks off on failure", content_type = "application/x-tar")))]
async fn filesystem(caller: Caller, Segment(name): Segment) -> Result<impl axum::response::IntoResponse> {
    Ok(([("content-type", "application/x-tar")], caller.export(&name).await?))
}

/// Make a template of an image in a registry
#[utoipa::path(post, path = "/aenv/v1/pulls", request_body = Pull,
    responses((status = 201, description = "The template", body = TemplateView)))]
async fn pull(caller: Caller, Body(request): Body<Pull>) -> Created {
    let reference: Reference = request.reference.parse().map_err(Error::invalid)?;
    let name = parse_name(request.name.as_ref().unwrap_or(&request.reference))?;
    let shape = self::shape(request.resources, Shape::default())?;
    let image = caller.importer.pull(reference, request.credentials).await?;
    Ok((
        StatusCode::CREATED,
        Json(TemplateView::of(caller.templates.add_image(name, image, shape).await?, &caller)),
    ))
}

/// Make a template of uploaded layers
#[utoipa::path(post, path = "/aenv/v1/images", request_body = NewImage,
    responses((status = 201, description = "The template", body = TemplateView)))]
async fn add_image(caller: Caller, Body(request): Body<NewImage>) -> Created {
    let recipe = Recipe { layers: request.layers, config: request.config, overlaybd: None };
    let (name, shape) = (parse_name(&request.name)?, self::shape(request.resources, Shape::default())?);
    let image = caller.importer.assemble(recipe).await?;
    Ok((
        StatusCode::CREATED,
        Json(TemplateView::of(caller.templates.add_image(name, image, shape).await?, &caller)),
    ))
}

/// Ask whether a layer needs uploading
#[utoipa::path(get, path = "/aenv/v1/layers/{digest}", params(("digest" = String, Path)),
    responses((status = 200, description = "Whether the server has it", body = LayerStatus)))]
async fn layer_status(caller: Caller, Segment(digest): Segment) -> Result<Json<LayerStatus>> {
    let present = caller.importer.has_layer(&digest.try_into().map_err(Error::invalid)?).await?;
    if let (true, Some(routing)) = (present, caller.routing()) {
        routing.share_layers().await?;
    }
    Ok(Json(LayerStatus { present }))
}

/// Upload an OCI layer
#[utoipa::path(put, path = "/aenv/v1/layers/{digest}", params(("digest" = String, Path)),
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is checked and converted")))]
async fn upload_layer(
    caller: Caller,
    Segment(digest): Segment,
    body: axum::body::Body,
) -> Result<StatusCode> {
    let digest = Digest::try_from(digest).map_err(Error::invalid)?;
    caller.importer.upload_layer(&digest, chunks(body)).await?;
    if let Some(routing) = caller.routing() {
        routing.share_layers().await?;
    }
    Ok(StatusCode::NO_CONTENT)
}
