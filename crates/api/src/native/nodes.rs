//! A cluster's nodes, and moving sandboxes between them.

use aenv_cluster::Member;
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::cluster::Drained;
use crate::extract::{Body, SandboxId};
use crate::{Api, Error, Result, Routing, Shared};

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
    /// Memory moves only between nodes that have the same.
    platform: String,
    /// These two are as of its last heartbeat.
    vms: usize,
    free_bytes: u64,
}

impl From<Member> for NodeView {
    fn from(Member { id, report, is_silent }: Member) -> Self {
        let (profile, load) = (&report.profile, &report.load);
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

fn routing(api: &Api) -> Result<&Routing> {
    let message =
        "this server is in no cluster: start each node with --catalog postgres://… and a shared --store";
    api.routing.as_ref().ok_or_else(|| Error::new(StatusCode::CONFLICT, message))
}

/// List the cluster's nodes
#[utoipa::path(get, path = "/aenv/v1/nodes",
    responses((status = 200, description = "All that hold a lease", body = Vec<NodeView>)))]
pub(crate) async fn list_nodes(State(api): Shared) -> Result<Json<Vec<NodeView>>> {
    let cluster = &routing(&api)?.cluster;
    cluster.read_peers().await?;
    let mut nodes: Vec<_> = cluster.members().into_iter().map(NodeView::from).collect();
    nodes.sort_by(|one, other| (&one.name, &one.id).cmp(&(&other.name, &other.id)));
    Ok(Json(nodes))
}

/// Move a node's sandboxes away, and give it no more until it restarts
#[utoipa::path(post, path = "/aenv/v1/nodes/{node}/drain",
    params(("node" = String, Path, description = "Its ID or name, or `self`")),
    responses((status = 200, description = "What has moved, and what could not", body = Drained)))]
pub(crate) async fn drain(State(api): Shared) -> Result<Json<Drained>> {
    // In a task of its own, so that a client that hangs up leaves none asleep halfway.
    tokio::spawn(async move { routing(&api)?.drain().await }).await.map_err(Error::internal)?.map(Json)
}

/// Give a drained node sandboxes again
#[utoipa::path(delete, path = "/aenv/v1/nodes/{node}/drain",
    params(("node" = String, Path, description = "Its ID or name, or `self`")),
    responses((status = 204, description = "It takes them")))]
pub(crate) async fn undrain(State(api): Shared) -> Result<StatusCode> {
    routing(&api)?.set_draining(false).await.map(|()| StatusCode::NO_CONTENT)
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Move {
    /// Its ID or name.
    node: String,
}

/// Move a sandbox of any project to a node, with its memory
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/move", params(("id" = String, Path)), request_body = Move,
    responses((status = 204, description = "It runs there")))]
pub(crate) async fn move_sandbox(
    State(api): Shared,
    SandboxId(id): SandboxId,
    Body(Move { node }): Body<Move>,
) -> Result<StatusCode> {
    let moving = async move {
        let routing = routing(&api)?;
        if node.trim().eq_ignore_ascii_case("self") {
            return Err(Error::invalid("any node may be the one that answers: give a node's ID or name"));
        }
        routing.move_to(&id, &routing.find_node(&node).await?).await
    };
    tokio::spawn(moving).await.map_err(Error::internal)?.map(|()| StatusCode::NO_CONTENT)
}
