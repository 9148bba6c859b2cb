//! Routes about the host's speed and memory.

use aenv_api_types::{Histogram, NodeStatus};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;

use crate::Shared;

/// Describe the host's memory and its pools
#[utoipa::path(get, path = "/aenv/v1/node", responses((status = 200, description = "Their figures", body = NodeStatus)))]
pub(crate) async fn node_status(State(api): Shared) -> Json<NodeStatus> {
    Json(api.control.node.status())
}

/// End the pooled VMMs and VMs
#[utoipa::path(delete, path = "/aenv/v1/node/spares",
    responses((status = 204, description = "There are none until after the next start")))]
pub(crate) async fn drop_spares(State(api): Shared) -> StatusCode {
    api.control.node.empty_pools().await;
    StatusCode::NO_CONTENT
}

/// Read how long each phase of each operation has taken, since the server started
#[utoipa::path(get, path = "/aenv/v1/node/timings",
    responses((status = 200, description = "Each bucket counts all up to its bound", body = Vec<Histogram>)))]
pub(crate) async fn timings(State(api): Shared) -> Json<Vec<Histogram>> {
    Json(api.control.timings.histograms())
}
