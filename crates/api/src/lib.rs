//! The HTTP API: E2B's routes, our own under `/aenv/v1/`, and the proxy to guests, on one listener.

mod auth;
mod caller;
mod cipher;
mod cluster;
mod console;
mod e2b;
mod error;
mod extract;
mod idempotency;
mod metrics;
mod native;
mod openapi;
mod operator;
mod paging;
mod proxy;
mod rate;
mod reload;
mod requests;
mod storage;
mod timing;
mod unauthenticated;
mod uploads;

use std::path::PathBuf;
use std::sync::Arc;

use aenv_build::Builds;
use aenv_catalog::Catalog;
use aenv_sandbox::{Node, Sandboxes};
use aenv_store::Store;
use aenv_template::{Importer, Templates, Upkeep};
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::get;

use axum::Router;
use subtle::ConstantTimeEq;

use crate::caller::Caller;
pub use crate::cluster::Routing;
pub use crate::e2b::templates::planner::RecipePlanner;
use crate::error::{Error, Result};
pub use crate::idempotency::Idempotency;
pub use crate::proxy::{KnownKeys, Signers};
pub use crate::rate::Rates;
pub use crate::reload::for_old_processes;
pub use crate::requests::Requests;
pub use crate::timing::Timings;
pub use crate::unauthenticated::Lookups;

/// All of the server. Only the operator's routes and the proxy get it: the others get a `Caller`.
pub struct Api {
    pub catalog: Catalog,
    pub sandboxes: Sandboxes,
    pub templates: Templates,
    pub builds: Arc<Builds>,
    pub importer: Arc<Importer>,
    pub upkeep: Upkeep,
    pub node: Arc<Node>,
    /// In a cluster.
    pub routing: Option<Routing>,
    pub store: Store,
    pub idempotency: Idempotency,
    pub timings: Timings,
    pub requests: Requests,
    pub rates: Rates,
    pub known_keys: KnownKeys,
    pub lookups: Lookups,
    pub signers: Signers,
    /// The server's own, which is the operator's.
    pub key: String,
    /// Guests' ports are at `PORT-ID.DOMAIN`. Clients are told it, so that one that lacks `E2B_SANDBOX_URL` never falls back to E2B's own host.
    pub domain: String,
    pub info: aenv_api_types::Info,
    /// Where the newest process of this server takes the requests that older ones pass on.
    pub local_socket: PathBuf,
}

/// How a client connected. The listener gives it in place of the client's address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Scheme {
    Http,
    Https,
}

type Shared = State<Arc<Api>>;

pub fn router(api: Arc<Api>) -> Router {
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            Error::new(status, format!("aenv has no route {method} {}", uri.path()))
        }
    };
    let e2b = e2b::routes();
    let (routes, document) = native::batch::routes(e2b.clone().into())
        .merge(e2b)
        .merge(native::routes())
        .merge(uploads::routes())
        .merge(operator::routes(api.clone()))
        .split_for_parts();
    // Anyone may ask for it, so it is encoded only once.
    let document =
        ([(CONTENT_TYPE, "application/json")], Bytes::from(openapi::complete(document).to_string()));
    let (signed_path, signed_upload) = uploads::signed_route(api.clone());
    routes
        .fallback(unknown(StatusCode::NOT_IMPLEMENTED))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(api.clone(), auth::require_key))
        .route(&signed_path, signed_upload)
        .merge(cluster::peers::routes(api.clone()))
        .route("/health", get(health).with_state(api.clone()))
        .route("/openapi.json", get(document))
        .merge(console::routes())
        .layer(from_fn_with_state(api.clone(), requests::trace))
        .layer(from_fn_with_state(api.clone(), proxy::divert))
        .layer(from_fn_with_state(api.clone(), cluster::peers::greet))
        .layer(from_fn_with_state(api, reload::forward_if_replaced))
}

async fn health(State(api): Shared) -> Result<StatusCode> {
    match api.sandboxes.is_closing() && !api.sandboxes.is_retired() {
        true => Err(Error::unavailable("the server is stopping")),
        false => Ok(StatusCode::NO_CONTENT),
    }
}

fn carries(headers: &HeaderMap, name: &str, secret: &str) -> bool {
    headers.get(name).is_some_and(|value| is_same_secret(value, secret))
}

/// The time that it takes tells nothing of where they differ.
fn is_same_secret(given: impl AsRef<[u8]>, secret: &str) -> bool {
    given.as_ref().ct_eq(secret.as_bytes()).into()
}
