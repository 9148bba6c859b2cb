//! E2B's control plane. Each route must answer with exactly the success code that its clients expect.

mod create;
mod listing;
mod logs;
mod metrics;
mod sandboxes;
mod snapshots;
pub(crate) mod templates;

use axum::http::StatusCode;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::routing::any;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::dispatch::{To, route};
use crate::{Error, idempotency};

pub(crate) fn routes() -> OpenApiRouter {
    let lacking = |feature: &'static str, instead: &'static str| {
        any(async move || {
            Error::new(StatusCode::NOT_IMPLEMENTED, format!("aenv does not support {feature}: {instead}"))
        })
    };
    let volumes = lacking("volumes", "keep files in a snapshot, or upload them");
    let secrets = lacking("secrets", "pass them as variables or files");
    OpenApiRouter::new()
        .routes(routes!(create::fork))
        .routes(routes!(snapshots::create_snapshot))
        .route_layer(from_fn(idempotency::once))
        .routes(routes!(sandboxes::kill))
        .routes(routes!(sandboxes::pause))
        .routes(routes!(sandboxes::set_timeout))
        .routes(routes!(sandboxes::refresh))
        .routes(routes!(sandboxes::set_retention))
        .routes(routes!(sandboxes::set_network))
        .routes(routes!(logs::logs_v1))
        .routes(routes!(logs::logs))
        .routes(routes!(metrics::metrics))
        .route_layer(from_fn_with_state(To::SandboxOwner, route))
        .routes(routes!(create::create_v1))
        .routes(routes!(create::create))
        .routes(routes!(sandboxes::connect_v1))
        .routes(routes!(sandboxes::connect))
        .routes(routes!(sandboxes::resume))
        .routes(routes!(listing::list_running))
        .routes(routes!(listing::list))
        .routes(routes!(sandboxes::describe))
        .routes(routes!(metrics::latest_metrics))
        .routes(routes!(snapshots::list_snapshots))
        .merge(templates::routes())
        .route("/volumes", volumes.clone())
        .route("/volumes/{*rest}", volumes.clone())
        .route("/volumecontent/{*rest}", volumes)
        .route("/secrets", secrets.clone())
        .route("/secrets/{*rest}", secrets)
}
