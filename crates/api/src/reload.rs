//! After a reload, the old process forwards new requests to the process that serves now, over a socket that only root
//! can reach.

use aenv_control::accept_from_predecessor;
use axum::Router;
use axum::extract::{Request, State};
use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::middleware::{Next, from_fn};
use axum::response::Response;

use crate::{Result, Shared};

/// Closing an idle connection could race with its next request. So that request is served, and its reply ends the connection.
pub(crate) async fn forward_if_replaced(
    State(api): Shared,
    request: Request,
    next: Next,
) -> Result<Response> {
    if !api.control.router.is_replaced() {
        return Ok(next.run(request).await);
    }
    let mut response = api.control.router.to_successor(request).await?;
    response.headers_mut().entry(CONNECTION).or_insert(HeaderValue::from_static("close"));
    Ok(response)
}

/// Adapts `routes` to the local socket. They believe what an old process says of a request, so no client may reach them.
pub fn for_old_processes(routes: Router) -> Router {
    routes.layer(from_fn(async |mut request: Request, next: Next| {
        accept_from_predecessor(&mut request)?;
        Result::Ok(next.run(request).await)
    }))
}
