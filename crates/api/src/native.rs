//! Our own routes.

pub(crate) mod batch;
pub(crate) mod builds;
pub(crate) mod commands;
mod diff;
pub(crate) mod idle;
mod images;
pub(crate) mod keys;
pub(crate) mod layers;
pub(crate) mod node;
pub(crate) mod nodes;
pub(crate) mod quotas;
mod sandboxes;
pub(crate) mod templates;
pub(crate) mod tree;

use aenv_api_types::{Info, Resources};
use aenv_types::Shape;
use axum::Json;
use axum::middleware::from_fn;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use crate::{Caller, Result, cluster};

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
        .routes(routes!(templates::templates))
        .routes(routes!(templates::template))
        .routes(routes!(templates::image_config))
        .routes(routes!(templates::filesystem))
        .routes(routes!(images::pull))
        .routes(routes!(images::layer_status, images::upload_layer))
        .routes(routes!(images::add_image))
        .routes(routes!(builds::build_plan).layer(from_fn(cluster::to_new_builder)))
        .routes(routes!(builds::cancel_build).layer(from_fn(cluster::to_builder)))
        .routes(routes!(builds::follow_build))
}

/// Describe the server
#[utoipa::path(get, path = "/aenv/v1/info",
    responses((status = 200, description = "Its version, VMM and disk export", body = Info)))]
async fn info(caller: Caller) -> Json<Info> {
    Json(caller.info().clone())
}
