//! Signed URLs for builds' uploads, which E2B's clients send without the API key.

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

/// Makes URLs that act for one API key, and stop working when that key is revoked.
pub(crate) struct Signer<'a> {
    secret: &'a str,
    /// The server's own key has no ID.
    by: Option<&'a Id>,
}

impl<'a> Signer<'a> {
    pub(crate) fn new(secret: &'a str, by: Option<&'a Id>) -> Self {
        Self { secret, by }
    }

    /// The URL is on the host that the client of `request` has asked for.
    pub(crate) fn url(&self, key: &Id, request: &Parts) -> Result<String> {
        let header = |name| request.headers.get(name).and_then(|value| value.to_str().ok());
        let is_secure = Scheme::is_https(&request.extensions)
            || header("x-forwarded-proto").is_some_and(|scheme| scheme.eq_ignore_ascii_case("https"));
        let host =
            header(HOST.as_str()).ok_or_else(|| Error::invalid("the request has no Host: send one"))?;
        let expires = (Timestamp::now() + URL_LIFETIME).as_second();
        let scheme = if is_secure { "https" } else { "http" };
        let token = self.sign(key, expires);
        let by = self.by.map(|id| format!("by={id}&")).unwrap_or_default();
        Ok(format!("{scheme}://{host}{SIGNED_PATH}/{key}?{by}expires={expires}&token={token}"))
    }

    pub(crate) fn sign(&self, key: &Id, expires: i64) -> Id {
        let inputs = [b"upload", self.secret.as_bytes(), key.as_str().as_bytes(), &expires.to_le_bytes()];
        Id::derived_for(self.by.map(Id::as_str), &inputs)
    }
}
