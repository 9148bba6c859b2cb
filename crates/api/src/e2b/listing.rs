//! Lists of sandboxes.

use aenv_control::Window;
use aenv_types::Sandbox;
use axum::Json;
use axum::response::Response;

use crate::extract::Query;
use crate::paging::Paging;
use crate::wire::filter::{Filter, LIVING};
use crate::wire::sandbox::ListedSandbox;
use crate::{Caller, Result};

/// List sandboxes
#[utoipa::path(get, path = "/v2/sandboxes", params(Filter, Paging),
    responses((status = 200, description = "One page", body = Vec<ListedSandbox>)))]
pub(super) async fn list(
    caller: Caller,
    Query(filter): Query<Filter>,
    Query(paging): Query<Paging>,
) -> Result<Response> {
    let sandboxes = filter.living(&caller, &filter.states(&LIVING)?, paging.window()?).await?;
    Ok(paging.cut(sandboxes, Sandbox::position).reply(ListedSandbox::from))
}

/// List the sandboxes that run, with no pages
#[utoipa::path(get, path = "/sandboxes", params(Filter),
    responses((status = 200, description = "All of them", body = Vec<ListedSandbox>)))]
pub(super) async fn list_running(
    caller: Caller,
    Query(filter): Query<Filter>,
) -> Result<Json<Vec<ListedSandbox>>> {
    let sandboxes = filter.living(&caller, &["running"], Window::newest(u32::MAX)).await?;
    Ok(Json(sandboxes.into_iter().map(ListedSandbox::from).collect()))
}
