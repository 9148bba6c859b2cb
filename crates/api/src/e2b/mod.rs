//! E2B's control plane. Its clients parse nothing from a success code other than the one they expect.

mod listing;
mod sandboxes;
mod snapshots;
mod wire;

use std::sync::Arc;

use axum::Router;
use axum::routing::{delete, get, post};

use crate::Api;

pub(crate) fn routes() -> Router<Arc<Api>> {
    // The two versions differ in their default timeout, in seconds.
    Router::new()
        .route("/sandboxes", get(listing::running).post(sandboxes::create::<15>))
        .route("/v2/sandboxes", get(listing::sandboxes).post(sandboxes::create::<300>))
        .route("/sandboxes/{id}/connect", post(sandboxes::connect::<15>))
        .route("/v2/sandboxes/{id}/connect", post(sandboxes::connect::<300>))
        .route("/sandboxes/{id}", get(sandboxes::get).delete(sandboxes::kill))
        .route("/sandboxes/{id}/timeout", post(sandboxes::set_timeout))
        .route("/sandboxes/{id}/pause", post(sandboxes::pause))
        .route("/sandboxes/{id}/fork", post(sandboxes::fork))
        .route("/sandboxes/{id}/snapshots", post(snapshots::create))
        .route("/snapshots", get(snapshots::list))
        .route("/templates/{id}", delete(snapshots::delete))
}
