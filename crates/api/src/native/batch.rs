//! One call for all the sandboxes of a job. Each gets the call that a client would make, and so finds its own node.

use std::collections::BTreeMap;

use aenv_catalog::Window;
use aenv_types::{Id, Sandbox};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tower_service::Service;
use utoipa::ToSchema;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::extract::{Body, read_body};
use crate::paging::gather;
use crate::{Caller, Error, Result};

const AT_ONCE: usize = 32;

/// `single` has the routes for one sandbox.
pub(crate) fn routes(single: Router) -> OpenApiRouter {
    OpenApiRouter::new().routes(routes!(batch)).with_state(single)
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct Batch {
    action: Action,
    /// Metadata, all of which must match. It cannot be empty.
    selector: BTreeMap<String, String>,
    /// Of a resume, in seconds; by default 300. One that runs is kept running for at least as long.
    timeout: Option<u32>,
    /// If false, a pause keeps only the disk, and a resume uses only that.
    memory: Option<bool>,
}

#[derive(Clone, Copy, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
enum Action {
    Pause,
    Resume,
    Delete,
}

#[derive(Serialize, ToSchema)]
struct BatchResult {
    #[serde(rename = "sandboxID")]
    id: String,
    /// `done`, `unchanged` if it was so already, or `failed`.
    result: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<Error>,
}

/// Pause, resume or delete every sandbox that has some metadata
#[utoipa::path(post, path = "/aenv/v1/batch", request_body = Batch,
    responses((status = 200, description = "The result for each, oldest first", body = Vec<BatchResult>)))]
async fn batch(
    State(single): State<Router>,
    caller: Caller,
    Body(batch): Body<Batch>,
) -> Result<Json<Vec<BatchResult>>> {
    if batch.selector.is_empty() {
        return Err(Error::invalid(
            "the selector is empty, and would match every sandbox: name some metadata",
        ));
    }
    let matches = |sandbox: &Sandbox| {
        batch.selector.iter().all(|(key, value)| sandbox.settings.metadata.get(key) == Some(value))
    };
    let all = Window { oldest_first: true, after: None, limit: u32::MAX };
    let found =
        gather(all, |window| caller.catalog.sandboxes_in(window, None), Sandbox::position, matches).await?;
    let ids: Vec<_> = found.into_iter().map(|sandbox| sandbox.id).collect();

    // In a task of its own, so that a client that hangs up does not leave half of a job.
    let results = tokio::spawn(async move {
        let settle = async |id: Id| {
            let (result, error) = match batch.apply(single.clone(), &caller, &id).await {
                Ok(has_changed) => (if has_changed { "done" } else { "unchanged" }, None),
                Err(error) => ("failed", Some(error)),
            };
            BatchResult { id: id.to_string(), result, error }
        };
        stream::iter(ids).map(settle).buffered(AT_ONCE).collect().await
    });
    results.await.map(Json).map_err(Error::internal)
}

impl Batch {
    /// Says whether that has changed it.
    async fn apply(&self, mut single: Router, caller: &Caller, id: &Id) -> Result<bool> {
        let (method, path, if_so_already) = match self.action {
            Action::Pause => (Method::POST, format!("/sandboxes/{id}/pause"), StatusCode::CONFLICT),
            Action::Resume => (Method::POST, format!("/v2/sandboxes/{id}/connect"), StatusCode::OK),
            Action::Delete => (Method::DELETE, format!("/sandboxes/{id}"), StatusCode::NOT_FOUND),
        };
        let body = json!({"timeout": self.timeout, "memory": self.memory}).to_string();
        let request = Request::builder().method(method).uri(path).extension(caller.clone());
        let Ok(response) = single.call(request.body(body).map_err(Error::internal)?).await;
        let status = response.status();
        let reply = read_body(response.into_body()).await?;
        if status == if_so_already || status.is_success() {
            return Ok(status != if_so_already);
        }
        Err(Error::relayed(status, &reply))
    }
}
