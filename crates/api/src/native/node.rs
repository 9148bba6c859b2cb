//! Routes about the host's speed and memory.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Shared;
use crate::timing::Histogram;

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// Those of sandboxes and of builds' steps.
    pub vms: usize,
    pub promised_bytes: u64,
    /// What those VMs use and do not share.
    pub private_bytes: u64,
    /// The same of the server and the volume server.
    pub server_bytes: u64,
    /// What VMs may still take before sandboxes are put to sleep.
    pub bytes_left: u64,
    /// VMMs that wait for a sandbox.
    pub spares: usize,
    /// Restored machines of hot templates that do, and those that are still to be made.
    pub standbys: usize,
    pub standbys_due: usize,
    /// Of each kind.
    pub most_spares: usize,
}

/// Describe the host's memory and its spare VMMs
#[utoipa::path(get, path = "/aenv/v1/node", responses((status = 200, description = "Their figures", body = NodeStatus)))]
pub(crate) async fn node_status(State(api): Shared) -> Json<NodeStatus> {
    let (memory, spares) = (api.node.memory_use(), api.node.count_spares());
    Json(NodeStatus {
        vms: memory.vms,
        promised_bytes: memory.promised,
        private_bytes: memory.private,
        server_bytes: memory.servers,
        bytes_left: memory.left,
        spares: spares.vmms,
        standbys: spares.standbys,
        standbys_due: spares.standbys_due,
        most_spares: spares.most,
    })
}

/// End the spare VMMs and the standbys
#[utoipa::path(delete, path = "/aenv/v1/node/spares",
    responses((status = 204, description = "There are none until after the next start")))]
pub(crate) async fn drop_spares(State(api): Shared) -> StatusCode {
    api.node.drop_spares().await;
    StatusCode::NO_CONTENT
}

/// Read how long each phase of each operation has taken, since the server started
#[utoipa::path(get, path = "/aenv/v1/node/timings",
    responses((status = 200, description = "Each bucket counts all up to its bound", body = Vec<Histogram>)))]
pub(crate) async fn timings(State(api): Shared) -> Json<Vec<Histogram>> {
    Json(api.timings.histograms())
}
