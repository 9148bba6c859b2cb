//! The HTTP API: E2B's routes, Docker's under `/docker/`, our own under `/aenv/v1/`, and the proxy to guests, on one listener.
//!
//! This crate only translates. It parses a request, calls `aenv_control`, and formats the result.

mod auth;
mod caller;
mod console;
mod dispatch;
mod docker;
mod e2b;
mod error;
mod extract;
mod idempotency;
mod metrics;
mod native;
mod openapi;
mod operator;
mod paging;
mod peers;
mod proxy;
mod rate;
mod reload;
mod requests;
mod signer;
mod state;
mod unknown_fields;
mod uploads;
mod wire;

use std::sync::Arc;

use aenv_control::Control;
pub use aenv_control::Scheme;
use axum::Router;
use axum::body::Bytes;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::http::{Method, StatusCode, Uri};
use axum::middleware::from_fn_with_state;
use axum::routing::{get, put};

use crate::caller::Caller;
pub use crate::e2b::templates::planner::RecipePlanner;
use crate::error::{Error, Result};
use crate::proxy::Proxy;
use crate::rate::Rates;
pub use crate::reload::for_old_processes;
use crate::signer::SIGNED_PATH;
pub use crate::state::Settings;
use crate::state::{Api, Shared};

pub fn router(control: Arc<Control>, settings: Settings) -> Router {
    let proxy = Arc::new(Proxy::new(control.clone(), settings.domain.clone()));
    let rates = Rates::new(settings.request_rate);
    let api = Arc::new(Api { control, settings, rates, requests: Arc::default() });
    let unknown = |status| {
        async move |method: Method, uri: Uri| {
            Error::new(status, format!("aenv has no route {method} {}", uri.path()))
        }
    };
    let (routes, document) = e2b::routes()
        .merge(native::routes())
        .merge(docker::stack_routes())
        .merge(operator::routes(api.clone()))
        .split_for_parts();
    let document = Arc::new(openapi::complete(document));
    // Anyone may ask for the document, so it is encoded only once.
    let encoded = ([(CONTENT_TYPE, "application/json")], Bytes::from(document.to_string()));
    routes
        .route_layer(from_fn_with_state(document, unknown_fields::refuse))
        .merge(docker::routes())
        .fallback(unknown(StatusCode::NOT_IMPLEMENTED))
        .method_not_allowed_fallback(unknown(StatusCode::METHOD_NOT_ALLOWED))
        .layer(from_fn_with_state(api.clone(), auth::require_key))
        .route(&format!("{SIGNED_PATH}/{{key}}"), put(uploads::upload_signed).with_state(api.clone()))
        .merge(e2b::volume_content::routes(api.clone()))
        .merge(peers::routes(api.clone()))
        .route("/health", get(health).with_state(api.clone()))
        .route("/openapi.json", get(encoded))
        .merge(console::routes())
        .layer(from_fn_with_state(api.requests.clone(), requests::trace))
        .layer(from_fn_with_state(proxy, proxy::divert))
        .layer(from_fn_with_state(api.clone(), peers::accept))
        .layer(from_fn_with_state(api, reload::forward_if_replaced))
}

async fn health(State(api): Shared) -> Result<StatusCode> {
    match api.control.sandboxes.is_closing() && !api.control.sandboxes.is_retired() {
        true => Err(Error::new(StatusCode::SERVICE_UNAVAILABLE, "the server is stopping")),
        false => Ok(StatusCode::NO_CONTENT),
    }
}
