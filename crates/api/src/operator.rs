//! The routes that reach every project, or the host. Only the server's own key opens them.

use std::sync::Arc;

use axum::middleware::{from_fn, from_fn_with_state};
use utoipa_axum::router::{OpenApiRouter, UtoipaMethodRouterExt};
use utoipa_axum::routes;

use crate::dispatch::{To, route};
use crate::native::{keys, node, nodes, quotas, store};
use crate::{Api, auth, metrics};

pub(crate) fn routes(api: Arc<Api>) -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(keys::create_key, keys::list_keys))
        .routes(routes!(keys::revoke_key))
        .routes(routes!(quotas::project_quota, quotas::set_quota))
        .routes(routes!(node::node_status))
        .routes(routes!(node::drop_spares))
        .routes(routes!(node::timings))
        .routes(routes!(metrics::scrape))
        .routes(routes!(nodes::list_nodes))
        .routes(routes!(nodes::drain, nodes::undrain).layer(from_fn_with_state(To::Node, route)))
        .routes(routes!(nodes::move_sandbox).layer(from_fn_with_state(To::SandboxOwner, route)))
        .routes(routes!(store::store_status))
        .routes(routes!(store::node_store_status).layer(from_fn_with_state(To::Node, route)))
        .routes(routes!(store::collect))
        .routes(routes!(store::check))
        .routes(routes!(store::reindex))
        .routes(routes!(store::forget))
        .route_layer(from_fn(auth::require_operator))
        .with_state(api)
}
