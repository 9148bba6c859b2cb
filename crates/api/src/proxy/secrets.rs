//! Keeping this server's secrets from guests. Clients send theirs with every request, whoever it is for.

use aenv_control::{Control, is_same_secret};
use aenv_types::Sandbox;
use axum::http::{HeaderMap, HeaderValue, Uri};

use crate::{Error, Result};

pub(super) const TRAFFIC_TOKEN: &str = "e2b-traffic-access-token";
/// These headers are removed only if they hold one of our secrets, because a service may use them for its own.
const CARRIERS: [&str; 3] = ["authorization", "x-access-token", "x-api-key"];

pub(super) fn carries(headers: &HeaderMap, name: &str, secret: &str) -> bool {
    headers.get(name).is_some_and(|value| is_same_secret(value, secret))
}

pub(super) async fn remove_from(control: &Control, sandbox: &Sandbox, headers: &mut HeaderMap) -> Result<()> {
    headers.remove(TRAFFIC_TOKEN);
    for name in CARRIERS {
        let mut holds_ours = false;
        for value in headers.get_all(name) {
            holds_ours = holds_ours || is_ours(control, sandbox, value).await?;
        }
        if holds_ours {
            headers.remove(name);
        }
    }
    Ok(())
}

async fn is_ours(control: &Control, sandbox: &Sandbox, value: &HeaderValue) -> Result<bool> {
    // The secret may follow a scheme, such as `Bearer`.
    let secret = value.to_str().ok().and_then(|text| text.rsplit(' ').next()).unwrap_or_default();
    let mut tokens = sandbox.traffic_token.iter().chain([&sandbox.access_token]);
    Ok(tokens.any(|token| is_same_secret(secret, token)) || control.keys.is_secret(secret).await?)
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
