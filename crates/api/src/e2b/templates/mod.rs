//! Templates as E2B has them. Its template is our family, whose name is its ID; each of its builds is a template of
//! ours.

mod builds;
mod dockerfile;
mod instruction;
mod listing;
pub(crate) mod planner;
mod ready;
mod recipe;
mod tags;

use axum::middleware::from_fn_with_state;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::dispatch::{To, route};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(builds::start_build))
        .route_layer(from_fn_with_state(To::NewBuilder, route))
        .routes(routes!(builds::request_build))
        .routes(routes!(builds::upload_link))
        .routes(routes!(builds::build_status))
        .routes(routes!(builds::build_logs))
        .routes(routes!(listing::list_templates_v1))
        .routes(routes!(listing::list_templates))
        .routes(routes!(listing::describe_template_v1, listing::delete_template))
        .routes(routes!(listing::describe_template, listing::publish))
        .routes(routes!(listing::list_builds))
        .routes(routes!(tags::resolve_alias))
        .routes(routes!(tags::assign_tags, tags::remove_tags))
        .routes(routes!(tags::list_tags))
}
