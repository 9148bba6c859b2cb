//! Signed URLs for builds' uploads, and tokens for volumes' content. E2B's clients send both without the API key.

use std::time::Duration;

use aenv_control::Scheme;
use aenv_types::Id;
use axum::http::header::HOST;
use axum::http::request::Parts;
use jiff::Timestamp;

use crate::{Error, Result};

pub(crate) const SIGNED_PATH: &str = "/aenv/v1/signed-uploads";
/// An upload must start within this time.
const URL_LIFETIME: Duration = Duration::from_secs(3600);

/// Makes a URL that acts for the API key `by`, and stops working when that key is revoked. The server's own key has no
/// ID. The URL is on the host that the client of `request` has asked for.
pub(crate) fn signed_url(secret: &str, by: Option<&Id>, key: &Id, request: &Parts) -> Result<String> {
    let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
    let is_secure = Scheme::is_https(&request.extensions)
        || header("x-forwarded-proto").is_some_and(|scheme| scheme.eq_ignore_ascii_case("https"));
    let host = header(HOST.as_str()).ok_or_else(|| Error::invalid("the request has no Host: send one"))?;
    let expires = (Timestamp::now() + URL_LIFETIME).as_second();
    let scheme = if is_secure { "https" } else { "http" };
    let token = sign(secret, by, key, expires);
    let by = by.map(|id| format!("by={id}&")).unwrap_or_default();
    Ok(format!("{scheme}://{host}{SIGNED_PATH}/{key}?{by}expires={expires}&token={token}"))
}

pub(crate) fn sign(secret: &str, by: Option<&Id>, key: &Id, expires: i64) -> Id {
    let inputs = [b"upload", secret.as_bytes(), key.as_str().as_bytes(), &expires.to_le_bytes()];
    Id::derived_for(by.map(Id::as_str), &inputs)
}

/// A token that acts for the API key `by`, on one volume, until that key is revoked. Clients never renew one.
pub(crate) fn volume_token(secret: &str, by: Option<&Id>, volume: &str) -> String {
    let by = by.map(Id::as_str);
    format!(
        "{}.{}",
        by.unwrap_or_default(),
        Id::derived_for(by, &[b"volume", secret.as_bytes(), volume.as_bytes()])
    )
}
