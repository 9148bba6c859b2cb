//! Reading what a registry or its token service has answered.

use std::collections::HashMap;
use std::time::Duration;

use reqwest::Response;
use reqwest::header::{AsHeaderName, RETRY_AFTER};
use serde_json::Value;

use crate::oci::MAX_DOCUMENT;
use crate::{Error, Reference, Result};

/// A rate limit that lasts longer is not waited out.
pub(super) const MAX_WAIT: Duration = Duration::from_secs(60);
const MAX_MESSAGE: usize = 300;

pub(super) fn header(response: &Response, name: impl AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

pub(super) fn retry_after(response: &Response) -> Option<Duration> {
    header(response, RETRY_AFTER)?.parse().ok().map(Duration::from_secs)
}

pub(super) fn is_transient(response: &Response) -> bool {
    matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504)
        && retry_after(response).is_none_or(|wait| wait <= MAX_WAIT)
}

pub(super) async fn document(mut response: Response) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    while let Some(chunk) = response.chunk().await? {
        bytes.extend(chunk);
        if bytes.len() as u64 > MAX_DOCUMENT {
            return Err(Error::OverLimit("a manifest or configuration is over the limit of 8 MiB".into()));
        }
    }
    Ok(bytes)
}

/// Turns a failure into an error that has the registry's own words.
pub(super) async fn check(response: Response, reference: &Reference) -> Result<Response> {
    let status = response.status();
    if status.is_success() {
        return Ok(response);
    }
    let failure = if is_transient(&response) { Error::Unavailable } else { Error::Registry };
    let said = message(&document(response).await.unwrap_or_default());
    let said = said.map(|message| format!(" ({message:?})")).unwrap_or_default();
    let log_in = format!("log in with `aenv login {}`", reference.registry);
    Err(match status.as_u16() {
        404 => Error::NotFound(format!(
            "{reference} was not found in its registry{said}: check the name and tag"
        )),
        401 | 403 => Error::Denied(format!(
            "the registry denied access to {reference}{said}: check the name, or {log_in}"
        )),
        429 => failure(format!(
            "the registry's rate limit is reached for {reference}{said}: try later, {log_in}, or use --registry-mirror"
        )),
        _ => failure(format!("the registry answered {status} for {reference}{said}: try again later")),
    })
}

/// Only the registries' own forms are quoted. A user can name any server as a registry, and must not get to read its pages.
fn message(body: &[u8]) -> Option<String> {
    let reply: Value = serde_json::from_slice(body).ok()?;
    let message = reply["errors"][0]["message"].as_str().or(reply["details"].as_str())?;
    Some(message.chars().take(MAX_MESSAGE).collect())
}

/// The parameters of `Bearer realm="…",service="…"`. A quoted value may hold commas.
pub(super) fn bearer_parameters(challenge: &str) -> Option<HashMap<String, String>> {
    let (_, mut rest) =
        challenge.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))?;
    let mut parameters = HashMap::new();
    while let Some((name, after)) = rest.split_once('=') {
        let value;
        (value, rest) = match after.strip_prefix('"') {
            Some(quoted) => quoted.split_once('"')?,
            None => after.split_once(',').unwrap_or((after, "")),
        };
        parameters.insert(name.trim_matches([',', ' ']).to_ascii_lowercase(), value.to_owned());
    }
    Some(parameters)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn challenges_parse() {
        let parameters =
            bearer_parameters(r#"bearer scope="a:b:pull,push", Realm="https://t/x?y=z",service=s"#).unwrap();
        assert_eq!([&parameters["realm"], &parameters["service"]], ["https://t/x?y=z", "s"]);
        assert!(bearer_parameters(r#"Basic realm="r""#).is_none());
    }
}
