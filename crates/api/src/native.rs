//! Our own routes, and their messages, which the command line shares.

use std::sync::Arc;

use aenv_catalog::{Source, Template};
use aenv_image::{Credentials, Digest, Recipe, Reference};
use aenv_store::Shape;
use aenv_template::parse_name;
use axum::extract::State;
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::extract::{Body, Segment};
use crate::{Api, Error, Result, Shared};

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    pub version: String,
    pub vmm: String,
    pub emulated: bool,
    pub disk_export: String,
}

/// What is left out takes its default.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Resources {
    #[serde(rename = "cpuCount", default, deserialize_with = "amount")]
    pub vcpus: Option<u32>,
    #[serde(rename = "memoryMB", default, deserialize_with = "amount")]
    pub memory_mib: Option<u32>,
    #[serde(rename = "diskSizeMB", default, deserialize_with = "amount")]
    pub disk_mib: Option<u32>,
}

/// A flattened field's errors have no path, so this one names the fields itself.
fn amount<'de, D: serde::Deserializer<'de>>(deserializer: D) -> std::result::Result<Option<u32>, D::Error> {
    Option::deserialize(deserializer).map_err(|error| {
        serde::de::Error::custom(format!("cpuCount, memoryMB and diskSizeMB are whole numbers: {error}"))
    })
}

impl Resources {
    pub(crate) fn or(self, default: Shape) -> Result<Shape> {
        let shape = Shape {
            vcpus: self.vcpus.unwrap_or(default.vcpus),
            memory_mib: self.memory_mib.unwrap_or(default.memory_mib),
            disk_mib: self.disk_mib.unwrap_or(default.disk_mib),
        };
        aenv_sandbox::check_shape(shape)?;
        Ok(shape)
    }
}

#[derive(Serialize, Deserialize)]
pub struct Pull {
    pub reference: String,
    /// The reference, unless given.
    pub name: Option<String>,
    pub credentials: Option<Credentials>,
    #[serde(flatten)]
    pub resources: Resources,
}

/// An image whose layers were uploaded.
#[derive(Serialize, Deserialize)]
pub struct NewImage {
    pub name: String,
    #[serde(flatten)]
    pub recipe: Recipe,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Serialize, Deserialize)]
pub struct LayerStatus {
    pub present: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct TemplateView {
    #[serde(rename = "templateID")]
    id: String,
    names: Vec<String>,
    kind: &'static str,
    created_at: Timestamp,
    #[serde(flatten)]
    resources: Resources,
}

impl From<Template> for TemplateView {
    fn from(Template { id, names, source, created_at, shape, .. }: Template) -> Self {
        let resources = Resources {
            vcpus: Some(shape.vcpus),
            memory_mib: Some(shape.memory_mib),
            disk_mib: Some(shape.disk_mib),
        };
        let kind = if source == Source::Image { "image" } else { "snapshot" };
        Self { id: id.to_string(), names, kind, created_at, resources }
    }
}

pub(crate) fn routes() -> Router<Arc<Api>> {
    Router::new()
        .route("/aenv/v1/info", get(async |State(api): Shared| Json(api.info.clone())))
        .route("/aenv/v1/templates", get(templates))
        .route("/aenv/v1/pulls", post(pull))
        .route("/aenv/v1/layers/{digest}", get(layer_status).put(upload_layer))
        .route("/aenv/v1/images", post(add_image))
}

type Created = Result<(StatusCode, Json<TemplateView>)>;

async fn templates(State(api): Shared) -> Result<Json<Vec<TemplateView>>> {
    let mut templates = api.templates.list().await?;
    templates.sort_by_key(|template| template.created_at);
    Ok(Json(templates.into_iter().map(Into::into).collect()))
}

async fn pull(State(api): Shared, Body(request): Body<Pull>) -> Created {
    let reference: Reference = request.reference.parse().map_err(Error::invalid)?;
    let name = parse_name(request.name.as_ref().unwrap_or(&request.reference))?;
    let shape = request.resources.or(Shape::default())?;
    let recipe = api.templates.pull(reference, request.credentials).await?;
    Ok((StatusCode::CREATED, Json(api.templates.add_image(name, recipe, shape).await?.into())))
}

async fn add_image(State(api): Shared, Body(request): Body<NewImage>) -> Created {
    let (name, shape) = (parse_name(&request.name)?, request.resources.or(Shape::default())?);
    Ok((StatusCode::CREATED, Json(api.templates.add_image(name, request.recipe, shape).await?.into())))
}

async fn layer_status(State(api): Shared, Segment(digest): Segment) -> Result<Json<LayerStatus>> {
    Ok(Json(LayerStatus { present: api.templates.has_layer(&digest.try_into().map_err(Error::invalid)?) }))
}

async fn upload_layer(
    State(api): Shared,
    Segment(digest): Segment,
    body: axum::body::Body,
) -> Result<StatusCode> {
    let digest = Digest::try_from(digest).map_err(Error::invalid)?;
    api.templates.upload_layer(&digest, body.into_data_stream().map_err(std::io::Error::other)).await?;
    Ok(StatusCode::NO_CONTENT)
}
