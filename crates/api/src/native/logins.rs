//! A project's logins for registries.

use std::collections::BTreeMap;

use aenv_image::Login;
use axum::Json;
use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::extract::{Body, Segment};
use crate::{Caller, Error, Result};

#[derive(Serialize, ToSchema)]
pub(super) struct LoginView {
    registry: String,
}

/// List the registries that the project has a login for
#[utoipa::path(get, path = "/aenv/v1/logins",
    responses((status = 200, description = "The registries", body = Vec<LoginView>)))]
pub(super) async fn list_logins(caller: Caller) -> Result<Json<Vec<LoginView>>> {
    Ok(Json(
        caller.importer.logins().list().await?.into_iter().map(|registry| LoginView { registry }).collect(),
    ))
}

/// Set the login for the project's pulls from a registry
///
/// Give `username` and `password`, or for ECR `awsAccessKeyId`, `awsSecretAccessKey` and `awsRegion`.
#[utoipa::path(put, path = "/aenv/v1/logins/{registry}", request_body = BTreeMap<String, String>,
    responses((status = 204, description = "It is stored")))]
pub(super) async fn set_login(
    caller: Caller,
    Segment(registry): Segment,
    Body(fields): Body<BTreeMap<String, String>>,
) -> Result<StatusCode> {
    let login: Login = serde_json::from_value(serde_json::json!(fields))
        .map_err(|wanted| Error::invalid(format!("the login is incomplete: give {wanted}")))?;
    caller.importer.logins().set(&registry, &login).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Delete the project's login for a registry
#[utoipa::path(delete, path = "/aenv/v1/logins/{registry}",
    responses((status = 204, description = "The project has none")))]
pub(super) async fn delete_login(caller: Caller, Segment(registry): Segment) -> Result<StatusCode> {
    caller.importer.logins().delete(&registry).await?;
    Ok(StatusCode::NO_CONTENT)
}
