//! The HTTP API: E2B's routes, our own under `/aenv/v1/`, and the proxy to guests, on one listener.

mod e2b;
mod error;
mod extract;
mod idempotency;
pub mod native;
mod openapi;
mod paging;
mod proxy;
mod storage;
mod timing;
mod uploads;

use std::sync::Arc;

use aenv_build::Builds;
use aenv_sandbox::{Node, Sandboxes};
use aenv_store::Store;
use aenv_template::{Importer, Templates, Upkeep};

use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::{Next, from_fn_with_state};
use axum::response::Response;
use axum::routing::get;

use axum::{Json, Router};
use subtle::ConstantTimeEq;

use crate::error::{Error, Result};
pub use crate::idempotency::Idempotency;
pub use crate::timing::Timings;

pub struct Api {
    pub sandboxes: Sandboxes,
    pub templates: Templates,
    pub builds: Arc<Builds>,
    pub importer: Importer,
    pub upkeep: Upkeep,
    pub node: Arc<Node>,
    pub store: Store,
    pub idempotency: Idempotency,
    pub timings: Timings,
    pub key: String,
    /// Guests' ports are at `PORT-ID.DOMAIN`. Clients are told it, so that one that lacks `E2B_SANDBOX_URL` never falls back to E2B's own host.
    pub domain: String,
    pub info: native::Info,
}

/// How a client connected. The listener gives it in place of the client's address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    Http,
    Https,
}

type Shared = State<Arc<Api>>;

pub fn router(api: Api) -> Router {
    let api = Arc::new(api);
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            Error::new(status, format!("aenv has no route {method} {}", uri.path()))
        }
    };
    let (routes, document) = e2b::routes(&api)
        .merge(native::routes())
        .merge(storage::routes())
        .merge(uploads::routes())
        .split_for_parts();
    let document = Json(openapi::complete(document));
    let (signed_path, signed_upload) = uploads::signed_route();
    routes
        .fallback(unknown(StatusCode::NOT_IMPLEMENTED))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(api.clone(), require_key))
        .route(&signed_path, signed_upload)
        .route("/health", get(StatusCode::NO_CONTENT))
        .route("/openapi.json", get(document))
        .layer(from_fn_with_state(api.clone(), proxy::divert))
        .with_state(api)
}

async fn require_key(State(api): Shared, request: Request, next: Next) -> Result<Response> {
    if !carries(request.headers(), "x-api-key", &api.key) {
        let message =
            "the API key is missing or wrong: send the server's key in X-API-KEY (`aenv env` prints it)";
        return Err(Error::new(StatusCode::UNAUTHORIZED, message));
    }
    Ok(next.run(request).await)
}

fn carries(headers: &HeaderMap, name: &str, secret: &str) -> bool {
    headers.get(name).is_some_and(|value| value.as_bytes().ct_eq(secret.as_bytes()).into())
}
