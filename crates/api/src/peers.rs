//! The routes that only other nodes may call.

use std::sync::Arc;

use aenv_control::Hop;
use aenv_control::peers::{
    CHILDREN_PATH, LAYERS_PATH, NewChild, ROOM_PATH, SANDBOXES_PATH, SECRETS_PATH, UPLOADS_PATH,
};
use aenv_types::{Id, LayerId, Project, Sandbox};
use axum::body::Body;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{Next, from_fn};
use axum::response::Response;
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::extract::{SandboxPath, Segment};
use crate::{Api, Error, Result, Shared};

/// A layer for all routes, because a node may forward any client's request.
pub(crate) async fn accept(State(api): Shared, request: Request, next: Next) -> Result<Response> {
    Ok(api.control.router.accept(request, |request| next.run(request)).await?)
}

pub(crate) fn routes(api: Arc<Api>) -> Router {
    Router::new()
        .route(ROOM_PATH, get(async |State(api): Shared| Result::Ok(api.control.node.require_room()?)))
        .route(
            SECRETS_PATH,
            get(async |State(api): Shared| Result::Ok(api.control.node.refresh_secrets().await?)),
        )
        .route(CHILDREN_PATH, post(start_child))
        .route(&format!("{SANDBOXES_PATH}/{{id}}"), get(check_running).post(wake))
        .route(&format!("{LAYERS_PATH}/{{id}}/{{start}}/{{end}}"), get(read_layer))
        .route(&format!("{UPLOADS_PATH}/{{id}}"), get(read_upload))
        .route(&format!("{UPLOADS_PATH}/{{id}}/copy/{{project}}"), get(copy_upload))
        .route_layer(from_fn(require_node))
        .layer(DefaultBodyLimit::disable())
        .with_state(api)
}

/// Refuses a client's request even if a node has forwarded it, which its count of hops shows.
async fn require_node(request: Request, next: Next) -> Result<Response> {
    match request.extensions().get() {
        Some(Hop { count: 0, .. }) => Ok(next.run(request).await),
        _ => Err(aenv_control::Error::NotAPeer.into()),
    }
}

async fn start_child(State(api): Shared, Json(child): Json<NewChild>) -> Result<Json<Sandbox>> {
    api.control.node.require_room()?;
    Ok(Json(api.control.sandboxes.of(&child.project).start_child(child.point, child.timeout).await?))
}

async fn check_running(State(api): Shared, SandboxPath(id): SandboxPath) -> StatusCode {
    if api.control.sandboxes.running(&id).is_some() { StatusCode::OK } else { StatusCode::NOT_FOUND }
}

async fn wake(State(api): Shared, SandboxPath(id): SandboxPath) -> Result<Json<()>> {
    Ok(Json(api.control.sandboxes.wake(&id).await?))
}

async fn read_layer(
    State(api): Shared,
    Segment((layer, start, end)): Segment<(LayerId, u64, u64)>,
) -> Result<Vec<u8>> {
    Ok(api.control.node.read_layer(layer, start..end).await?)
}

async fn copy_upload(State(api): Shared, Segment((name, project)): Segment<(Id, Project)>) -> Result<()> {
    Ok(api.control.builds.uploads().fetch(&name, &project).await?)
}

async fn read_upload(State(api): Shared, Segment(name): Segment<Id>) -> Result<Body> {
    let tar = api.control.builds.uploads().read_own(&name).await?;
    tar.map(Body::from_stream).ok_or_else(|| Error::new(StatusCode::NOT_FOUND, "it has expired"))
}
