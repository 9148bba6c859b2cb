//! Our own routes for builds, which take a plan.

use aenv_api_types::{BuildView, NewBuild};
use aenv_build::{Input, Request, check_plan};
use aenv_control::{Build, Progress, shape};
use aenv_types::Shape;
use axum::Json;
use axum::http::StatusCode;
use axum::response::Response;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::extract::{Body, Query, Segment};
use crate::paging::Paging;
use crate::wire::filter::Searched;
use crate::wire::template::{MAX_LINES, status_of};
use crate::{Caller, Error, Result};

/// The same as Docker's.
const MAX_SECRET: usize = 500 << 10;

pub(super) fn view(Build { id, names, progress, created_at, .. }: Build, lines: Vec<String>) -> BuildView {
    let status = status_of(&progress);
    let (place, message) = match progress {
        Progress::Waiting | Progress::Ready => (None, None),
        Progress::Building { place } => (Some(place), None),
        Progress::Failed { place, message } => (Some(place), Some(message)),
    };
    BuildView { id: id.to_string(), names, status, place, message, created_at, lines }
}

/// Start a build
#[utoipa::path(post, path = "/aenv/v1/builds", request_body = NewBuild,
    responses((status = 202, description = "It is under way", body = BuildView)))]
pub(super) async fn build_plan(
    caller: Caller,
    Body(NewBuild { name, mut plan, resources }): Body<NewBuild>,
) -> Result<(StatusCode, Json<BuildView>)> {
    check_plan(&plan)?;
    for (id, text) in &mut plan.secrets {
        let value = BASE64_STANDARD.decode(&text).ok().filter(|value| value.len() <= MAX_SECRET);
        let refusal = || {
            Error::invalid(format!("the secret {id:?} is not Base64 of up to 500 KiB: pass a smaller one"))
        };
        *text = caller.encrypt(value.ok_or_else(refusal)?).0;
    }
    let shape = shape(resources, Shape::default())?;
    let build =
        caller.builds.request(Request { name, tags: vec![], shape, size: None, free_disk_mib: None }).await?;
    caller.builds.start(&build.id, &Input::Plan(Box::new(plan))).await?;
    Ok((StatusCode::ACCEPTED, Json(view(build, vec![]))))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Position {
    /// How many lines of the log to leave out.
    offset: Option<u32>,
}

/// Follow a build, by ID or as the latest under a name
#[utoipa::path(get, path = "/aenv/v1/builds/{id}", params(Position),
    responses((status = 200, description = "Its status and its log", body = BuildView)))]
pub(super) async fn follow_build(
    caller: Caller,
    Segment(id_or_name): Segment,
    Query(Position { offset }): Query<Position>,
) -> Result<Json<BuildView>> {
    let build = caller.builds.find(&id_or_name).await?;
    let lines = caller.builds.log(&build.id, offset.unwrap_or(0), MAX_LINES).await?;
    Ok(Json(view(build, lines.into_iter().map(|line| line.text).collect())))
}

/// List builds, those that have failed too
#[utoipa::path(get, path = "/aenv/v1/builds", params(Searched, Paging),
    responses((status = 200, description = "One page, without their logs", body = Vec<BuildView>)))]
pub(super) async fn list_builds(
    caller: Caller,
    Query(searched): Query<Searched>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let builds = caller.builds.list(paging.window()?, searched.text()?).await?;
    Ok(paging.cut(builds, Build::position).reply(|build| view(build, Vec::new())))
}

/// Cancel a build
#[utoipa::path(delete, path = "/aenv/v1/builds/{id}",
    responses((status = 204, description = "It is about to end, or had ended")))]
pub(super) async fn cancel_build(caller: Caller, Segment(id_or_name): Segment) -> Result<StatusCode> {
    caller.builds.cancel(&caller.builds.find(&id_or_name).await?.id).await?;
    Ok(StatusCode::NO_CONTENT)
}
