//! Routes about the store as a whole.

use aenv_control::{Collected, Findings, Forgotten, Reindexed};
use axum::Json;
use axum::extract::State;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::Body;
use crate::wire::options::seconds;
use crate::{Error, Result, Shared};

/// The counts are since the storage daemon started.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StoreStatus {
    cached_bytes: u64,
    fetches: u64,
    fetched_bytes: u64,
    /// How often a read had to wait for a fetch.
    waits: u64,
    /// Guests' reads and writes that wait now, for a fetch or for room.
    requests_waiting: u64,
    /// What running sandboxes have written since their last capture.
    unsealed_bytes: u64,
    staged_bytes: u64,
    /// On the disk that has this server's home.
    free_bytes: u64,
    /// The store's size at this server's last garbage collection, if it has run one.
    stored_bytes: Option<u64>,
    /// Changes that are not yet durable.
    uploads_waiting: usize,
    /// Why uploads fail, while they do.
    upload_error: Option<String>,
}

/// Describe the cache and the uploads
#[utoipa::path(get, path = "/aenv/v1/store", responses((status = 200, description = "Their figures", body = StoreStatus)))]
pub(crate) async fn store_status(State(api): Shared) -> Result<Json<StoreStatus>> {
    let status = api.control.node.storage_status().await?;
    let uploads = api.control.node.upload_status();
    Ok(Json(StoreStatus {
        cached_bytes: status.cache.held_bytes,
        fetches: status.cache.fetches,
        fetched_bytes: status.cache.fetched_bytes,
        waits: status.cache.waits,
        requests_waiting: status.pending_requests,
        unsealed_bytes: status.unsealed_bytes,
        staged_bytes: uploads.staged_bytes,
        free_bytes: uploads.free_bytes,
        stored_bytes: api.control.upkeep.stored_bytes(),
        uploads_waiting: uploads.waiting.map_err(Error::internal)?,
        upload_error: uploads.error,
    }))
}

/// Describe the cache and the uploads of one node of a cluster
#[utoipa::path(get, path = "/aenv/v1/nodes/{node}/store",
    params(("node" = String, Path, description = "Its ID or name, or `self`")),
    responses((status = 200, description = "Their figures", body = StoreStatus)))]
pub(crate) async fn node_store_status(api: Shared) -> Result<Json<StoreStatus>> {
    api.control.nodes()?;
    store_status(api).await
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Collect {
    /// In seconds; by default 3600. Less is safe only while no server that uses the store is busy.
    grace: Option<u32>,
}

/// Delete what nothing has needed for a while
#[utoipa::path(post, path = "/aenv/v1/store/gc", request_body = Collect,
    responses((status = 200, description = "How many objects were `kept` and `deleted`, and `keptBytes`", body = Object)))]
pub(crate) async fn collect(State(api): Shared, Body(body): Body<Collect>) -> Result<Json<Collected>> {
    Ok(Json(api.control.collect_garbage(body.grace.map(seconds)).await?))
}

#[derive(Deserialize, ToSchema)]
pub(crate) struct Check {
    /// Read every byte, and not only the indexes.
    deep: Option<bool>,
}

/// Check that the store has all that its roots and the catalog's records need
#[utoipa::path(post, path = "/aenv/v1/store/check", request_body = Check,
    responses((status = 200, description = "How many were `checked` and `damaged`, the `problems`, and how many are `notInCatalog`", body = Object)))]
pub(crate) async fn check(State(api): Shared, Body(request): Body<Check>) -> Result<Json<Findings>> {
    Ok(Json(api.control.upkeep.check(request.deep == Some(true)).await?))
}

/// Add to the catalog what the store has of servers that do not run
#[utoipa::path(post, path = "/aenv/v1/store/reindex",
    responses((status = 200, description = "How many `templates`, `sandboxes` and, if any, `volumes` were added", body = Object)))]
pub(crate) async fn reindex(State(api): Shared) -> Result<Json<Reindexed>> {
    Ok(Json(api.control.upkeep.reindex().await?))
}

/// Stop keeping data for the servers whose records a reindex has adopted, unless they have come back
#[utoipa::path(post, path = "/aenv/v1/store/forget",
    responses((status = 200, description = "How many of their records were `released`", body = Object)))]
pub(crate) async fn forget(State(api): Shared) -> Result<Json<Forgotten>> {
    Ok(Json(api.control.upkeep.forget().await?))
}
