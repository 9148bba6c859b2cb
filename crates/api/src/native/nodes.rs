//! A cluster's nodes, and moving sandboxes between them.

use aenv_api_types::Drained;
use aenv_control::{Member, detached};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Body, SandboxPath};
use crate::{Result, Shared};

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct NodeView {
    #[serde(rename = "nodeID")]
    id: String,
    name: String,
    /// Where the other nodes reach it.
    url: String,
    /// `starting`, `ready`, `draining`, or `silent` if it has missed heartbeats.
    state: &'static str,
    version: String,
    /// A sandbox's memory can move only between nodes of the same platform.
    platform: String,
    /// These two are as of its last heartbeat.
    vms: usize,
    free_bytes: u64,
}

impl From<Member> for NodeView {
    fn from(Member { id, report, is_silent }: Member) -> Self {
        let profile = &report.profile;
        let load = &report.load;
        let scheme = if profile.address.certificate.is_some() { "https" } else { "http" };
        Self {
            id: id.to_string(),
            name: profile.name.clone(),
            url: format!("{scheme}://{}", profile.address.authority),
            state: match (is_silent, report.is_open, load.is_draining) {
                (true, ..) => "silent",
                (_, false, _) => "starting",
                (.., true) => "draining",
                _ => "ready",
            },
            version: profile.version.clone(),
            platform: profile.platform.to_string(),
            vms: load.vms,
            free_bytes: load.free_bytes,
        }
    }
}

/// List the cluster's nodes
#[utoipa::path(get, path = "/aenv/v1/nodes",
    responses((status = 200, description = "All that hold a lease", body = Vec<NodeView>)))]
pub(crate) async fn list_nodes(State(api): Shared) -> Result<Json<Vec<NodeView>>> {
    let mut nodes: Vec<_> = api.control.nodes()?.list().await?.into_iter().map(NodeView::from).collect();
    nodes.sort_by(|one, other| (&one.name, &one.id).cmp(&(&other.name, &other.id)));
    Ok(Json(nodes))
}

/// Move a node's sandboxes away, and give it no more until it restarts
#[utoipa::path(post, path = "/aenv/v1/nodes/{node}/drain",
    params(("node" = String, Path, description = "Its ID or name, or `self`")),
    responses((status = 200, description = "What has moved, and what could not", body = Drained)))]
pub(crate) async fn drain(State(api): Shared) -> Result<Json<Drained>> {
    // A client that hangs up must not leave a sandbox asleep halfway through its migration.
    Ok(Json(detached(async move { api.control.nodes()?.drain().await }).await?))
}

/// Give a drained node sandboxes again
#[utoipa::path(delete, path = "/aenv/v1/nodes/{node}/drain",
    params(("node" = String, Path, description = "Its ID or name, or `self`")),
    responses((status = 204, description = "It takes them")))]
pub(crate) async fn undrain(State(api): Shared) -> Result<StatusCode> {
    api.control.nodes()?.set_draining(false).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Move {
    /// Its ID or name.
    node: String,
}

/// Move a sandbox of any project to a node, with its memory
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/move", request_body = Move,
    responses((status = 204, description = "It runs there")))]
pub(crate) async fn move_sandbox(
    State(api): Shared,
    SandboxPath(id): SandboxPath,
    Body(Move { node }): Body<Move>,
) -> Result<StatusCode> {
    detached(async move { api.control.nodes()?.migrate(&id, &node).await }).await?;
    Ok(StatusCode::NO_CONTENT)
}
