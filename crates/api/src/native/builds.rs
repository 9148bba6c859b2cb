//! Our own routes for builds, which take a plan.

use aenv_build::{Request, check_plan};
use aenv_catalog::{Build, Progress};
use aenv_plan::Plan;
use aenv_store::Shape;
use axum::Json;
use axum::http::StatusCode;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::Resources;
use crate::extract::{Body, Query, Segment};
use crate::{Caller, Result};

const MOST_LINES: u32 = 1000;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewBuild {
    pub name: String,
    /// Stages and their steps, as `aenv build` makes them of a Dockerfile.
    #[schema(value_type = Object)]
    pub plan: Plan,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

impl From<&Progress> for BuildStatus {
    fn from(progress: &Progress) -> Self {
        match progress {
            Progress::Waiting => Self::Waiting,
            Progress::Building { .. } => Self::Building,
            Progress::Ready => Self::Ready,
            Progress::Failed { .. } => Self::Error,
        }
    }
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct BuildView {
    /// Its template's too, once it is ready.
    pub id: String,
    pub names: Vec<String>,
    pub status: BuildStatus,
    /// Where it is, or failed: a step's place, `base` or `finalize`.
    pub place: Option<String>,
    /// Why it failed.
    pub message: Option<String>,
    /// Up to 1000, from the offset. The log is at its end when the build has ended and there are none.
    pub lines: Vec<String>,
}

impl BuildView {
    fn of(Build { id, names, progress, .. }: Build, lines: Vec<String>) -> Self {
        let status = BuildStatus::from(&progress);
        let (place, message) = match progress {
            Progress::Waiting | Progress::Ready => (None, None),
            Progress::Building { place } => (Some(place), None),
            Progress::Failed { place, message } => (Some(place), Some(message)),
        };
        Self { id: id.to_string(), names, status, place, message, lines }
    }
}

/// Start a build
#[utoipa::path(post, path = "/aenv/v1/builds", request_body = NewBuild,
    responses((status = 202, description = "It is under way", body = BuildView)))]
pub(super) async fn build_plan(
    caller: Caller,
    Body(NewBuild { name, plan, resources }): Body<NewBuild>,
) -> Result<(StatusCode, Json<BuildView>)> {
    check_plan(&plan)?;
    let shape = resources.or(Shape::default())?;
    let build = caller.builds.request(Request { name, tags: vec![], shape, free_disk_mib: None }).await?;
    caller.builds.start(build.id.clone(), |_| async { Ok(plan) }).await?;
    Ok((StatusCode::ACCEPTED, Json(BuildView::of(build, vec![]))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Position {
    /// How many lines of the log to leave out.
    offset: Option<u32>,
}

/// Follow a build, by ID or as the latest under a name
#[utoipa::path(get, path = "/aenv/v1/builds/{id}", params(("id" = String, Path), Position),
    responses((status = 200, description = "Its status and its log", body = BuildView)))]
pub(super) async fn follow_build(
    caller: Caller,
    Segment(id_or_name): Segment,
    Query(Position { offset }): Query<Position>,
) -> Result<Json<BuildView>> {
    let build = caller.builds.find(&id_or_name).await?;
    let lines = caller.builds.log(&build.id, offset.unwrap_or(0), MOST_LINES).await?;
    Ok(Json(BuildView::of(build, lines.into_iter().map(|line| line.text).collect())))
}

/// Cancel a build
#[utoipa::path(delete, path = "/aenv/v1/builds/{id}", params(("id" = String, Path)),
    responses((status = 204, description = "It is about to end, or had ended")))]
pub(super) async fn cancel_build(caller: Caller, Segment(id_or_name): Segment) -> Result<StatusCode> {
    caller.builds.cancel(&caller.builds.find(&id_or_name).await?.id).await?;
    Ok(StatusCode::NO_CONTENT)
}
