//! What a node takes from other nodes.

use std::sync::Arc;

use aenv_build::UPLOADS_PATH;
use aenv_cluster::{Hop, LAYERS_PATH, PEER_HEADER};
use aenv_types::{Id, Project, Sandbox};
use axum::body::Body;
use axum::extract::{ConnectInfo, DefaultBodyLimit, Request, State};
use axum::http::{HeaderValue, StatusCode};
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};

use super::PassedOn;
use super::forks::NewChild;
use crate::extract::{SandboxId, Segment};
use crate::{Api, Error, Result, Scheme, Shared};

pub(super) const CHILDREN_PATH: &str = "/aenv/peer/children";
pub(super) const ROOM_PATH: &str = "/aenv/peer/room";
pub(super) const SANDBOXES_PATH: &str = "/aenv/peer/sandboxes";
/// On a reply that the node has got from yet another.
pub(super) const PASSED_ON: &str = "aenv-passed-on";

/// Gives a request from another node its [`Hop`], and the reply its proof.
pub(crate) async fn greet(State(api): Shared, mut request: Request, next: Next) -> Result<Response> {
    let (Some(routing), true) = (&api.routing, request.headers().contains_key(PEER_HEADER)) else {
        return Ok(next.run(request).await);
    };
    let (hop, receipt) = routing.cluster.unseal(&mut request).ok_or_else(stranger)?;
    request.extensions_mut().insert(ConnectInfo(if hop.is_https { Scheme::Https } else { Scheme::Http }));
    request.extensions_mut().insert(hop);
    let mut response = next.run(request).await;
    match response.extensions().get::<PassedOn>() {
        Some(_) => response.headers_mut().insert(PASSED_ON, HeaderValue::from_static("true")),
        None => response.headers_mut().remove(PASSED_ON),
    };
    receipt.sign(response.headers_mut());
    Ok(response)
}

pub(crate) fn routes(api: Arc<Api>) -> Router {
    Router::new()
        .route(ROOM_PATH, get(async |State(api): Shared| require_room(&api)))
        .route(CHILDREN_PATH, post(start_child))
        .route(&format!("{SANDBOXES_PATH}/{{id}}"), get(check_running).post(wake))
        .route(&format!("{LAYERS_PATH}/{{id}}/{{start}}/{{end}}"), get(read_layer))
        .route(&format!("{UPLOADS_PATH}/{{id}}"), get(read_upload))
        .route(&format!("{UPLOADS_PATH}/{{id}}/copy/{{project}}"), get(copy_upload))
        .route_layer(from_fn(require_node))
        .layer(DefaultBodyLimit::disable())
        .with_state(api)
}

/// A client's request that a node has passed on is not that node's own.
async fn require_node(request: Request, next: Next) -> Result<Response> {
    match request.extensions().get() {
        Some(Hop { count: 0, .. }) => Ok(next.run(request).await),
        _ => Err(stranger()),
    }
}

fn stranger() -> Error {
    Error::new(
        StatusCode::UNAUTHORIZED,
        "this is for the nodes of this cluster, and the request is from none",
    )
}

fn require_room(api: &Api) -> Result<()> {
    (api.node.places() > 0)
        .then_some(())
        .ok_or_else(|| Error::new(StatusCode::MISDIRECTED_REQUEST, "no room"))
}

async fn start_child(State(api): Shared, Json(child): Json<NewChild>) -> Result<Json<Sandbox>> {
    require_room(&api)?;
    Ok(Json(api.sandboxes.of(&child.project).start_child(child.point, child.timeout).await?))
}

async fn check_running(State(api): Shared, SandboxId(id): SandboxId) -> StatusCode {
    if api.sandboxes.running(&id).is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND }
}

async fn wake(State(api): Shared, SandboxId(id): SandboxId) -> Result<Json<()>> {
    Ok(Json(api.sandboxes.wake(&id).await?))
}

async fn read_layer(
    State(api): Shared,
    Segment((layer, start, end)): Segment<(Id, u64, u64)>,
) -> Result<Vec<u8>> {
    api.node.volumes().read_layer(layer, start..end).await.map_err(Error::unavailable)
}

async fn copy_upload(State(api): Shared, Segment((name, project)): Segment<(Id, Project)>) -> Result<()> {
    Ok(api.builds.uploads().fetch(&name, &project).await?)
}

async fn read_upload(State(api): Shared, Segment(name): Segment<Id>) -> Result<Body> {
    let tar = api.builds.uploads().read_own(&name).await?;
    tar.map(Body::from_stream).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "it has expired"))
}
