//! A client requests a build, uploads what each `COPY` needs, starts it, and polls its status.

use aenv_api_types::{BuildStatus, Resources};
use aenv_build::{BASE, FINALIZE, Request};
use aenv_control::{Build, Line, Progress, shape};
use aenv_template::{as_uuid, split_name};
use aenv_types::Shape;
use axum::Json;
use axum::http::StatusCode;
use axum::http::request::Parts;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::{IntoParams, ToSchema};

use super::instruction::upload_key;
use super::planner::input_for;
use super::recipe::Recipe;
use crate::extract::{Body, Query, Segment};
use crate::wire::template::{MAX_LINES, status_of};
use crate::{Caller, Error, Result};

#[derive(Deserialize, ToSchema)]
pub(super) struct NewTemplate {
    /// It may have a tag.
    name: Option<String>,
    /// What older clients send in place of `name`.
    alias: Option<String>,
    tags: Option<Vec<String>>,
    #[serde(rename = "minFreeDiskMb", alias = "minFreeDiskMB")]
    free_disk_mib: Option<u32>,
    /// With either maximum, its sandboxes can be resized up to them without losing their memory.
    #[serde(rename = "maxCpuCount")]
    max_vcpus: Option<u32>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mib: Option<u32>,
    #[serde(flatten)]
    resources: Resources,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Requested {
    #[serde(flatten)]
    ids: Ids,
    public: bool,
    names: Vec<String>,
    aliases: Vec<String>,
    tags: Vec<String>,
}

#[derive(Serialize, ToSchema)]
struct Ids {
    #[serde(rename = "templateID")]
    template: String,
    #[serde(rename = "buildID")]
    build: String,
}

impl From<&Build> for Ids {
    fn from(build: &Build) -> Self {
        Self { template: build.family.clone(), build: as_uuid(&build.id) }
    }
}

/// Request a build
#[utoipa::path(post, path = "/v3/templates", request_body = NewTemplate,
    responses((status = 202, description = "It waits to be started", body = Requested)))]
pub(super) async fn request_build(
    caller: Caller,
    Body(request): Body<NewTemplate>,
) -> Result<(StatusCode, Json<Requested>)> {
    let NewTemplate { name, alias, tags, free_disk_mib, max_vcpus, max_memory_mib, resources } = request;
    let name = name.or(alias).ok_or_else(|| Error::invalid("the template needs a name: give one"))?;
    let usual = Shape::default();
    let shape =
        shape(resources, Shape { disk_mib: usual.disk_mib.max(free_disk_mib.unwrap_or(0)), ..usual })?;
    let (shape, size) = aenv_control::resizable(shape, max_vcpus, max_memory_mib)?;
    let build = caller
        .builds
        .request(Request { name, tags: tags.unwrap_or_default(), shape, size, free_disk_mib })
        .await?;
    let requested = Requested {
        ids: Ids::from(&build),
        public: caller.templates.is_published(&build.family).await?,
        names: vec![build.family.clone()],
        aliases: vec![build.family.clone()],
        tags: build.names.iter().map(|name| split_name(name).1.into()).collect(),
    };
    Ok((StatusCode::ACCEPTED, Json(requested)))
}

#[derive(Serialize, ToSchema)]
pub(super) struct UploadLink {
    present: bool,
    /// Takes a PUT of the tar, without the API key, for an hour.
    url: String,
}

/// Ask where to upload a step's files
#[utoipa::path(get, path = "/templates/{id}/files/{hash}",
    responses((status = 201, description = "Where, and whether that is needed", body = UploadLink)))]
pub(super) async fn upload_link(
    caller: Caller,
    Segment((_, hash)): Segment<(String, String)>,
    request: Parts,
) -> Result<(StatusCode, Json<UploadLink>)> {
    let key = upload_key(&hash);
    let present = caller.builds.uploads().has(&key).await?;
    Ok((StatusCode::CREATED, Json(UploadLink { present, url: caller.upload_url(&key, &request)? })))
}

/// Start a build that was requested
#[utoipa::path(post, path = "/v2/templates/{id}/builds/{build}", request_body = Recipe,
    responses((status = 202, description = "It is under way, or was started before")))]
pub(super) async fn start_build(
    caller: Caller,
    Segment(ids): Segment<(String, String)>,
    Body(recipe): Body<Value>,
) -> Result<StatusCode> {
    let build = find(&caller, ids).await?;
    caller.builds.start(&build.id, &input_for(recipe, &caller)?).await?;
    Ok(StatusCode::ACCEPTED)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(rename_all = "camelCase")]
pub(super) struct Window {
    /// How many entries to leave out.
    logs_offset: Option<u32>,
    /// At most, and by default, 1000.
    limit: Option<u32>,
}

impl Window {
    async fn of(&self, build: &Build, caller: &Caller) -> Result<Vec<BuildLogEntry>> {
        let limit = self.limit.unwrap_or(MAX_LINES).min(MAX_LINES);
        let lines = caller.builds.log(&build.id, self.logs_offset.unwrap_or(0), limit).await?;
        let entry = |Line { at, text }| BuildLogEntry { timestamp: at, message: text, level: "info" };
        Ok(lines.into_iter().map(entry).collect())
    }
}

#[derive(Serialize, ToSchema)]
struct BuildLogEntry {
    timestamp: Timestamp,
    message: String,
    level: &'static str,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct BuildReport {
    #[serde(flatten)]
    ids: Ids,
    status: BuildStatus,
    /// Always empty.
    logs: Vec<String>,
    log_entries: Vec<BuildLogEntry>,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<Reason>,
}

#[derive(Serialize, ToSchema)]
struct Reason {
    message: String,
    /// A step's number, from 1; or `base` or `finalize`.
    step: String,
}

/// Read a build's status and log
#[utoipa::path(get, path = "/templates/{id}/builds/{build}/status", params(Window),
    responses((status = 200, description = "Its status, and a part of its log", body = BuildReport)))]
pub(super) async fn build_status(
    caller: Caller,
    Segment(ids): Segment<(String, String)>,
    Query(window): Query<Window>,
) -> Result<Json<BuildReport>> {
    let build = find(&caller, ids).await?;
    let reason = match &build.progress {
        Progress::Failed { place, message } => {
            let is_step = ![BASE, FINALIZE].contains(&place.as_str());
            let message = if is_step { format!("{place}: {message}") } else { message.clone() };
            Some(Reason { message, step: place.trim_start_matches("step ").into() })
        }
        _ => None,
    };
    let status = status_of(&build.progress);
    let log_entries = window.of(&build, &caller).await?;
    Ok(Json(BuildReport { ids: Ids::from(&build), status, logs: vec![], log_entries, reason }))
}

#[derive(Serialize, ToSchema)]
pub(super) struct BuildLog {
    logs: Vec<BuildLogEntry>,
}

/// Read a build's log
#[utoipa::path(get, path = "/templates/{id}/builds/{build}/logs", params(Window),
    responses((status = 200, description = "A part of it, oldest first", body = BuildLog)))]
pub(super) async fn build_logs(
    caller: Caller,
    Segment(ids): Segment<(String, String)>,
    Query(window): Query<Window>,
) -> Result<Json<BuildLog>> {
    Ok(Json(BuildLog { logs: window.of(&find(&caller, ids).await?, &caller).await? }))
}

async fn find(caller: &Caller, (family, id): (String, String)) -> Result<Build> {
    let build = Some(caller.builds.find(&id).await?).filter(|build| build.family == family.to_lowercase());
    Ok(build.ok_or(aenv_build::Error::NotFound(format!("{family}:{id}")))?)
}
