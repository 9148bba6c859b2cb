//! Checking keys. Each request asks the catalog, so a revocation holds at once, on every node.

use std::time::Instant;

use aenv_catalog::KeyHolder;
use aenv_cluster::Hop;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::Response;

use crate::{Api, Caller, Error, Result, Shared, is_same_secret, metrics};

impl Api {
    pub(crate) async fn holder_of(&self, secret: &str) -> Result<Option<KeyHolder>> {
        if is_same_secret(secret, &self.key) {
            return Ok(Some(KeyHolder::Operator));
        }
        Ok(self.lookups.key(&self.catalog, secret).await?.map(KeyHolder::Of))
    }
}

/// Gives the request its [`Caller`]. The first node that it reaches checks and counts it for all.
pub(crate) async fn require_key(State(api): Shared, mut request: Request, next: Next) -> Result<Response> {
    if let Some(Hop { holder: Some(holder), .. }) = request.extensions().get().cloned() {
        request.extensions_mut().insert(Caller::new(api, holder));
        return Ok(next.run(request).await);
    }
    let secret = secret_in(request.headers(), request.uri().path());
    let Some(holder) = api.holder_of(secret.unwrap_or_default()).await? else {
        let message = "the API key is missing or wrong, or was revoked: send one in X-API-KEY \
            (`aenv env` prints the server's, and `aenv key create` makes others)";
        return Err(Error::new(StatusCode::UNAUTHORIZED, message));
    };
    api.rates.admit(holder.key_id(), Instant::now())?;
    request.extensions_mut().insert(Caller::new(api, holder));
    Ok(next.run(request).await)
}

fn secret_in<'a>(headers: &'a HeaderMap, path: &str) -> Option<&'a str> {
    let header = |name| headers.get(name)?.to_str().ok();
    // It is what every scraper can send.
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
