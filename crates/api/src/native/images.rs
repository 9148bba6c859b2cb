//! Templates from images: pulled from a registry, or uploaded layer by layer.

use aenv_api_types::{LayerStatus, NewImage, Pull};
use aenv_control::shape;
use aenv_image::{Digest, Login, Recipe, Reference};
use aenv_template::parse_name;
use aenv_types::Shape;
use axum::Json;
use axum::http::StatusCode;

use super::templates::TemplateView;
use crate::extract::{Body, Segment, chunks};
use crate::{Caller, Error, Result};

type Created = Result<(StatusCode, Json<TemplateView>)>;

/// Make a template of an image in a registry
#[utoipa::path(post, path = "/aenv/v1/pulls", request_body = Pull,
    responses((status = 201, description = "The template", body = TemplateView)))]
pub(super) async fn pull(caller: Caller, Body(request): Body<Pull>) -> Created {
    let reference: Reference = request.reference.parse().map_err(Error::invalid)?;
    let name = parse_name(request.name.as_ref().unwrap_or(&request.reference))?;
    let shape = shape(request.resources, Shape::default())?;
    let image = caller.importer.pull(reference, request.credentials.map(Login::Password)).await?;
    let template = caller.templates.add_image(name, image, shape).await?;
    Ok((StatusCode::CREATED, Json(TemplateView::of(template, &caller))))
}

/// Make a template of uploaded layers
#[utoipa::path(post, path = "/aenv/v1/images", request_body = NewImage,
    responses((status = 201, description = "The template", body = TemplateView)))]
pub(super) async fn add_image(caller: Caller, Body(request): Body<NewImage>) -> Created {
    let recipe = Recipe { layers: request.layers, config: request.config, overlaybd: None };
    let name = parse_name(&request.name)?;
    let shape = shape(request.resources, Shape::default())?;
    let image = caller.importer.assemble(recipe).await?;
    let template = caller.templates.add_image(name, image, shape).await?;
    Ok((StatusCode::CREATED, Json(TemplateView::of(template, &caller))))
}

/// Ask whether a layer needs uploading
#[utoipa::path(get, path = "/aenv/v1/layers/{digest}",
    responses((status = 200, description = "Whether the server has it", body = LayerStatus)))]
pub(super) async fn layer_status(caller: Caller, Segment(digest): Segment) -> Result<Json<LayerStatus>> {
    let present = caller.importer.has_layer(&digest.try_into().map_err(Error::invalid)?).await?;
    if present {
        caller.publish_layers().await?;
    }
    Ok(Json(LayerStatus { present }))
}

/// Upload an OCI layer
#[utoipa::path(put, path = "/aenv/v1/layers/{digest}",
    request_body(content = String, content_type = "application/octet-stream"),
    responses((status = 204, description = "It is checked and converted")))]
pub(super) async fn upload_layer(
    caller: Caller,
    Segment(digest): Segment,
    body: axum::body::Body,
) -> Result<StatusCode> {
    let digest = Digest::try_from(digest).map_err(Error::invalid)?;
    caller.importer.upload_layer(&digest, chunks(body)).await?;
    caller.publish_layers().await?;
    Ok(StatusCode::NO_CONTENT)
}
