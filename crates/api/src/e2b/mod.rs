//! E2B's control plane. Each route must answer with exactly the success code that its clients expect.

mod create;
mod events;
mod listing;
mod logs;
mod metrics;
mod sandboxes;
mod secrets;
mod snapshots;
pub(crate) mod templates;
pub(crate) mod volume_content;
mod volumes;
mod webhooks;

use axum::middleware::{from_fn, from_fn_with_state};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::dispatch::{To, route};
use crate::idempotency;

pub(crate) fn routes() -> OpenApiRouter {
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
        .merge(secrets::routes())
        .merge(volumes::routes())
        .merge(events::routes())
        .merge(webhooks::routes())
}
