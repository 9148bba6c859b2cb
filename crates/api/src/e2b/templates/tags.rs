//! Aliases and tags. Both appear only once a build has succeeded.

use aenv_template::{Family, as_uuid};
use axum::Json;
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Body, Segment};
use crate::{Caller, Result};

#[derive(Serialize, ToSchema)]
pub(super) struct Alias {
    #[serde(rename = "templateID")]
    template: String,
    public: bool,
}

/// Ask whether a name is taken
#[utoipa::path(get, path = "/templates/aliases/{alias}",
    responses((status = 200, description = "Its template", body = Alias)))]
pub(super) async fn resolve_alias(caller: Caller, Segment(alias): Segment) -> Result<Json<Alias>> {
    let Family { name, member } = caller.templates.family(&alias).await?;
    let public = caller.templates.is_published(&name).await?;
    Ok(Json(Alias { template: member.public_id().into(), public }))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Assignment {
    /// `name`, `name:tag` or `name:BUILD-ID`.
    target: String,
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Assigned {
    #[serde(rename = "buildID")]
    build: String,
    tags: Vec<String>,
}

/// Move tags to a build
#[utoipa::path(post, path = "/templates/tags", request_body = Assignment,
    responses((status = 201, description = "The build has them", body = Assigned)))]
pub(super) async fn assign_tags(
    caller: Caller,
    Body(Assignment { target, tags }): Body<Assignment>,
) -> Result<(StatusCode, Json<Assigned>)> {
    let template = caller.templates.find(&target).await?;
    caller.templates.assign_tags(&template, &tags).await?;
    Ok((StatusCode::CREATED, Json(Assigned { build: as_uuid(&template.id), tags })))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct Removal {
    name: String,
    tags: Vec<String>,
}

/// Remove tags
#[utoipa::path(delete, path = "/templates/tags", request_body = Removal,
    responses((status = 204, description = "They are gone, and their builds stay")))]
pub(super) async fn remove_tags(caller: Caller, Body(request): Body<Removal>) -> Result<StatusCode> {
    caller.templates.remove_tags(&caller.templates.family(&request.name).await?.name, &request.tags).await?;
    Ok(StatusCode::NO_CONTENT)
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Tag {
    tag: String,
    #[serde(rename = "buildID")]
    build: String,
    /// When the build was made.
    created_at: Timestamp,
}

/// List a template's tags
#[utoipa::path(get, path = "/templates/{id}/tags",
    responses((status = 200, description = "Each with its build", body = Vec<Tag>)))]
pub(super) async fn list_tags(caller: Caller, Segment(id_or_name): Segment) -> Result<Json<Vec<Tag>>> {
    let family = caller.templates.family(&id_or_name).await?;
    let tags = caller.templates.tags(&family.name).await?.into_iter();
    let views = tags.map(|(tag, own)| Tag { tag, build: as_uuid(&own.id), created_at: own.created_at });
    Ok(Json(views.collect()))
}
