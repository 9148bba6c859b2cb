//! Routes that make, list and delete volumes.

use aenv_control::volumes;
use aenv_volume::Volume;
use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Body, Segment};
use crate::{Caller, Result};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new()
        .routes(routes!(create_volume, list_volumes))
        .routes(routes!(get_volume, delete_volume))
        .routes(routes!(set_volume_limit))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct NewVolume {
    name: String,
    /// By default 64 GiB.
    max_bytes: Option<u64>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct VolumeLimit {
    max_bytes: u64,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct ListedVolume {
    #[serde(rename = "volumeID")]
    id: String,
    name: String,
    max_bytes: u64,
    /// Its files' sizes, and 4 KiB for each name.
    used_bytes: u64,
}

#[derive(Serialize, ToSchema)]
struct VolumeView {
    #[serde(flatten)]
    listed: ListedVolume,
    /// For the routes under `/volumecontent`. It lasts as long as the API key that asked for it.
    token: String,
    /// Without it, the SDKs would send the token and the files to E2B's host.
    domain: String,
}

impl From<Volume> for ListedVolume {
    fn from(Volume { id, name, max_bytes, used_bytes }: Volume) -> Self {
        Self { id: id.to_string(), name, max_bytes, used_bytes }
    }
}

fn view(caller: &Caller, volume: Volume) -> Json<VolumeView> {
    Json(VolumeView {
        token: caller.volume_token(&volume.id),
        domain: caller.domain().into(),
        listed: volume.into(),
    })
}

/// Make a volume
#[utoipa::path(post, path = "/volumes", request_body = NewVolume,
    responses((status = 201, description = "It is empty", body = VolumeView)))]
async fn create_volume(caller: Caller, Body(new): Body<NewVolume>) -> Result<(StatusCode, Json<VolumeView>)> {
    Ok((StatusCode::CREATED, view(&caller, volumes::create(&caller, new.name, new.max_bytes).await?)))
}

/// List volumes
#[utoipa::path(get, path = "/volumes", responses((status = 200, description = "All, by name", body = Vec<ListedVolume>)))]
async fn list_volumes(caller: Caller) -> Result<Json<Vec<ListedVolume>>> {
    Ok(Json(volumes::list(&caller).await?.into_iter().map(Into::into).collect()))
}

/// Describe a volume
#[utoipa::path(get, path = "/volumes/{id}", responses((status = 200, description = "The volume", body = VolumeView)))]
async fn get_volume(caller: Caller, Segment(id): Segment) -> Result<Json<VolumeView>> {
    Ok(view(&caller, volumes::get(&caller, &id).await?))
}

/// Delete a volume and its files, even if it is mounted
#[utoipa::path(delete, path = "/volumes/{id}", responses((status = 204, description = "It is gone")))]
async fn delete_volume(caller: Caller, Segment(id): Segment) -> Result<StatusCode> {
    volumes::delete(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Set how much a volume may hold
#[utoipa::path(put, path = "/aenv/v1/volumes/{id}/limit", request_body = VolumeLimit,
    responses((status = 200, description = "The volume", body = ListedVolume)))]
async fn set_volume_limit(
    caller: Caller,
    Segment(id): Segment,
    Body(limit): Body<VolumeLimit>,
) -> Result<Json<ListedVolume>> {
    Ok(Json(volumes::set_limit(&caller, &id, limit.max_bytes).await?.into()))
}
