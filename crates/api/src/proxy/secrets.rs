//! Keeping this server's secrets from guests. Clients send theirs with every request, whoever it is for.

use std::collections::HashSet;
use std::sync::Mutex;

use aenv_types::{Id, Sandbox};
use axum::extract::Request;
use axum::http::{HeaderValue, Uri};

use super::port::TRAFFIC_TOKEN;
use crate::{Api, Error, Result, is_same_secret};

/// A service may use these for secrets of its own, which pass.
const CARRIERS: [&str; 3] = ["authorization", "x-access-token", "x-api-key"];

/// Hashes of the keys that traffic has carried, which need not be looked up again. A revoked one stays a secret.
#[derive(Default)]
pub struct KnownKeys(Mutex<HashSet<Id>>);

pub(super) async fn remove_from_headers(api: &Api, sandbox: &Sandbox, request: &mut Request) -> Result<()> {
    let headers = request.headers_mut();
    headers.remove(TRAFFIC_TOKEN);
    for name in CARRIERS {
        let mut holds_ours = false;
        for value in headers.get_all(name) {
            holds_ours = holds_ours || is_ours(api, sandbox, value).await?;
        }
        if holds_ours {
            headers.remove(name);
        }
    }
    Ok(())
}

async fn is_ours(api: &Api, sandbox: &Sandbox, value: &HeaderValue) -> Result<bool> {
    // After any scheme, such as `Bearer`.
    let secret = value.to_str().ok().and_then(|text| text.rsplit(' ').next()).unwrap_or_default();
    let mut tokens = sandbox.traffic_token.iter().chain([&sandbox.access_token]);
    let (hash, known) =
        (Id::derived(&[secret.as_bytes()]), || api.known_keys.0.lock().expect("no holder panics"));
    let is_a_nodes = api.routing.as_ref().is_some_and(|routing| routing.cluster.knows_key(secret));
    if is_a_nodes || tokens.any(|token| is_same_secret(secret, token)) || known().contains(&hash) {
        return Ok(true);
    }
    Ok(api.holder_of(secret).await?.inspect(|_| _ = known().insert(hash)).is_some())
}

/// The rest of the query stays as it was written.
pub(super) fn without_signature(uri: &Uri) -> Result<Uri> {
    let Some(query) = uri.query() else { return Ok(uri.clone()) };
    let is_signature =
        |pair: &str| form_urlencoded::parse(pair.as_bytes()).any(|(name, _)| name == "signature");
    let kept: Vec<_> = query.split('&').filter(|pair| !is_signature(pair)).collect();
    format!("{}?{}", uri.path(), kept.join("&")).parse().map_err(Error::invalid)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_signature_leaves_a_query() {
        let uri =
            Uri::from_static("/files?path=a%26signature%3Db+c&signature=v1_x&%73ignature=y&username=app");
        assert_eq!(without_signature(&uri).unwrap(), "/files?path=a%26signature%3Db+c&username=app");
    }
}
