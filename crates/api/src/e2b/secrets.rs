//! Routes for secrets. No reply has a value.

use std::collections::BTreeMap;

use aenv_control::secrets;
use aenv_types::Secret;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Body, Query, Segment};
use crate::paging::Paging;
use crate::{Caller, Error, Result};

pub(super) fn routes() -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(create_secret, list_secrets)).routes(routes!(
        get_secret,
        update_secret,
        delete_secret
    ))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct NewSecret {
    name: String,
    #[schema(value_type = String)]
    value: SecretValue,
    metadata: Option<BTreeMap<String, String>>,
    /// It then has a placeholder that cannot be guessed, and none by its name.
    randomized_placeholder: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct NewVersion {
    #[schema(value_type = String)]
    value: SecretValue,
    /// If given, it replaces the old.
    metadata: Option<BTreeMap<String, String>>,
}

/// The parser's refusal of anything but a string would quote it.
#[derive(Deserialize)]
struct SecretValue(serde_json::Value);

impl SecretValue {
    fn into_text(self) -> Result<String> {
        serde_json::from_value(self.0).map_err(|_| Error::invalid("the value is no string: put it in quotes"))
    }
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct SecretView {
    #[serde(rename = "secretID")]
    id: String,
    name: String,
    current_version: u32,
    metadata: BTreeMap<String, String>,
    created_at: Timestamp,
    updated_at: Timestamp,
    randomized_placeholder: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    placeholder: Option<String>,
}

impl SecretView {
    fn of(secret: Secret, has_placeholder: bool) -> Self {
        Self {
            placeholder: has_placeholder.then(|| secret.placeholder()),
            randomized_placeholder: secret.is_randomized(),
            id: secret.id,
            name: secret.name,
            current_version: secret.version,
            metadata: secret.metadata,
            created_at: secret.created_at,
            updated_at: secret.updated_at,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
struct Detail {
    include_placeholder: Option<bool>,
}

/// Store a secret
#[utoipa::path(post, path = "/secrets", request_body = NewSecret,
    responses((status = 201, description = "It is stored", body = SecretView)))]
async fn create_secret(
    caller: Caller,
    Body(request): Body<NewSecret>,
) -> Result<(StatusCode, Json<SecretView>)> {
    let new = secrets::NewSecret {
        name: request.name,
        value: request.value.into_text()?,
        metadata: request.metadata.unwrap_or_default(),
        is_randomized: request.randomized_placeholder == Some(true),
    };
    Ok((StatusCode::CREATED, Json(SecretView::of(secrets::create(&caller, new).await?, true))))
}

/// List secrets
#[utoipa::path(get, path = "/secrets", params(Paging),
    responses((status = 200, description = "A page of them", body = Vec<SecretView>)))]
async fn list_secrets(caller: Caller, Query(paging): Query<Paging>) -> Result<Response> {
    let position =
        |it: &Secret| (it.created_at.as_nanosecond().try_into().unwrap_or(i64::MAX), it.id.clone());
    Ok(paging
        .cut(secrets::list(&caller, paging.window()?).await?, position)
        .reply(|it| SecretView::of(it, false)))
}

/// Describe a secret, by its ID or its name
#[utoipa::path(get, path = "/secrets/{id}", params(Detail),
    responses((status = 200, description = "All but its value", body = SecretView)))]
async fn get_secret(
    caller: Caller,
    Segment(id): Segment,
    Query(detail): Query<Detail>,
) -> Result<Json<SecretView>> {
    Ok(Json(SecretView::of(secrets::get(&caller, &id).await?, detail.include_placeholder == Some(true))))
}

/// Give a secret a new value
#[utoipa::path(post, path = "/secrets/{id}", request_body = NewVersion,
    responses((status = 200, description = "Sandboxes' requests have the new value from now on", body = SecretView)))]
async fn update_secret(
    caller: Caller,
    Segment(id): Segment,
    Body(new): Body<NewVersion>,
) -> Result<Json<SecretView>> {
    Ok(Json(SecretView::of(
        secrets::update(&caller, &id, new.value.into_text()?, new.metadata).await?,
        false,
    )))
}

/// Delete a secret
#[utoipa::path(delete, path = "/secrets/{id}",
    responses((status = 204, description = "Requests that would need it fail from now on")))]
async fn delete_secret(caller: Caller, Segment(id): Segment) -> Result<StatusCode> {
    secrets::delete(&caller, &id).await?;
    Ok(StatusCode::NO_CONTENT)
}
