//! Making, listing and revoking keys.

use aenv_control::Key;
use aenv_types::{Project, parse_label};
use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Body, Segment};
use crate::{Result, Shared};

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct NewKey {
    name: String,
    /// By default `default`.
    #[schema(value_type = Option<String>)]
    project: Option<Project>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct KeyView {
    name: String,
    project: String,
    created_at: Timestamp,
    /// Only in the reply that makes it.
    #[serde(skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

impl From<Key> for KeyView {
    fn from(Key { name, project, created_at, .. }: Key) -> Self {
        Self { name, project: project.to_string(), created_at, key: None }
    }
}

/// Make a key for a project
#[utoipa::path(post, path = "/aenv/v1/keys", request_body = NewKey,
    responses((status = 201, description = "The key, which is never shown again", body = KeyView)))]
pub(crate) async fn create_key(
    State(api): Shared,
    Body(NewKey { name, project }): Body<NewKey>,
) -> Result<(StatusCode, Json<KeyView>)> {
    let (key, secret) = api.control.keys.create(&parse_label(&name)?, project.unwrap_or_default()).await?;
    Ok((StatusCode::CREATED, Json(KeyView { key: Some(secret), ..key.into() })))
}

/// List the keys, but for the server's own
#[utoipa::path(get, path = "/aenv/v1/keys",
    responses((status = 200, description = "Their names and projects", body = Vec<KeyView>)))]
pub(crate) async fn list_keys(State(api): Shared) -> Result<Json<Vec<KeyView>>> {
    Ok(Json(api.control.keys.list().await?.into_iter().map(Into::into).collect()))
}

/// Revoke a key
#[utoipa::path(delete, path = "/aenv/v1/keys/{name}",
    responses((status = 204, description = "It opens nothing any more; its project keeps what it has")))]
pub(crate) async fn revoke_key(State(api): Shared, Segment(name): Segment) -> Result<StatusCode> {
    api.control.keys.revoke(&parse_label(&name)?).await?;
    Ok(StatusCode::NO_CONTENT)
}
