//! Our own routes.

mod batch;
mod builds;
mod commands;
mod diff;
mod history;
mod images;
mod jobs;
pub(crate) mod keys;
mod lists;
mod logins;
pub(crate) mod node;
pub(crate) mod nodes;
pub(crate) mod quotas;
mod records;
mod sandboxes;
mod services;
pub(crate) mod store;
mod templates;

use aenv_api_types::Info;
use axum::Json;
use axum::middleware::from_fn_with_state;
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use crate::dispatch::{To, route};
use crate::{Caller, uploads};

pub(crate) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(sandboxes::roll_back))
        .routes(routes!(sandboxes::mount))
        .routes(routes!(commands::run_once))
        .routes(routes!(commands::kill_command))
        .routes(routes!(records::record))
        .routes(routes!(services::services))
        .routes(routes!(sandboxes::idle_state, sandboxes::set_idle))
        .route_layer(from_fn_with_state(To::SandboxOwner, route))
        .routes(routes!(batch::batch))
        .routes(routes!(sandboxes::tree))
        .routes(routes!(diff::diff))
        .routes(routes!(diff::patch))
        .routes(routes!(records::job_records))
        .routes(routes!(info))
        .routes(routes!(quotas::own_quota))
        .routes(routes!(lists::list_all))
        .routes(routes!(lists::count_all))
        .routes(routes!(jobs::list_jobs))
        .routes(routes!(jobs::describe_job))
        .routes(routes!(history::history))
        .routes(routes!(services::list_containers))
        .routes(routes!(sandboxes::describe_any))
        .routes(routes!(templates::templates))
        .routes(routes!(templates::template))
        .routes(routes!(templates::image_config))
        .routes(routes!(templates::filesystem))
        .routes(routes!(logins::list_logins))
        .routes(routes!(logins::set_login, logins::delete_login))
        .routes(routes!(images::pull))
        .routes(routes!(images::layer_status, images::upload_layer))
        .routes(routes!(images::add_image))
        .routes(routes!(builds::build_plan).layer(from_fn_with_state(To::NewBuilder, route)))
        .routes(routes!(builds::cancel_build).layer(from_fn_with_state(To::Builder, route)))
        .routes(routes!(builds::list_builds))
        .routes(routes!(builds::follow_build))
        .routes(routes!(uploads::check_upload, uploads::upload))
}

/// Describe the server
#[utoipa::path(get, path = "/aenv/v1/info",
    responses((status = 200, description = "Its version, VMM and disk export", body = Info)))]
async fn info(caller: Caller) -> Json<Info> {
    Json(caller.info().clone())
}
