//! Checking the API key of a request.

use std::time::Instant;

use aenv_control::Hop;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::{Caller, Error, Result, Shared, metrics};

/// Gives the request its [`Caller`]. Only the first node that a request reaches checks its key and its rate.
pub(crate) async fn require_key(State(api): Shared, mut request: Request, next: Next) -> Result<Response> {
    if let Some(Hop { holder: Some(holder), .. }) = request.extensions().get().cloned() {
        request.extensions_mut().insert(Caller::new(api, holder));
        return Ok(next.run(request).await);
    }
    let secret = secret_in(request.headers(), request.uri().path());
    let Some(holder) = api.control.keys.holder_of(secret.unwrap_or_default()).await? else {
        let message = "the API key is missing or wrong, or was revoked: send one in X-API-KEY \
            (`aenv env` prints the server's, and `aenv key create` makes others)";
        return Err(Error::new(StatusCode::UNAUTHORIZED, message));
    };
    api.rates.admit(holder.key_id(), Instant::now())?;
    let caller = Caller::new(api, holder);
    request.extensions_mut().insert(caller.clone());
    let response = next.run(request).await;
    // A route that aenv lacks is the client's mistake.
    if response.status().is_server_error() && response.status() != StatusCode::NOT_IMPLEMENTED {
        caller.note_server_error();
    }
    Ok(response)
}

fn secret_in<'a>(headers: &'a HeaderMap, path: &str) -> Option<&'a str> {
    let header = |name| headers.get(name)?.to_str().ok();
    // A bearer token is the only credential that every metrics scraper can send.
    let bearer =
        header("authorization").filter(|_| path == metrics::PATH).and_then(|text| text.split_once(' '));
    header("x-api-key")
        .or(bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|it| it.1.trim()))
}

pub(crate) async fn require_operator(caller: Caller, request: Request, next: Next) -> Result<Response> {
    if !caller.is_operator() {
        let message = "this is for the server's operator: use the server's own key, not a project's";
        return Err(Error::new(StatusCode::FORBIDDEN, message));
    }
    Ok(next.run(request).await)
}
