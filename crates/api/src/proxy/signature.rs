//! Signed URLs, which let their holder read or write one file without the sandbox's token.

use aenv_catalog::Sandbox;
use aenv_sandbox::Sandboxes;
use axum::extract::{Query, Request};
use axum::http::{Method, StatusCode};
use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use jiff::Timestamp;
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use crate::{Error, Result};

#[derive(Deserialize)]
pub(super) struct Signature {
    signature: String,
    #[serde(default)]
    path: String,
    #[serde(default)]
    username: String,
    /// In Unix seconds.
    signature_expiration: Option<i64>,
    #[serde(skip)]
    operation: &'static str,
}

impl Signature {
    pub(super) fn of(request: &Request) -> Option<Self> {
        let operation = match (request.uri().path(), request.method()) {
            ("/files", &Method::GET | &Method::HEAD) => "read",
            ("/files", &Method::POST) => "write",
            _ => return None,
        };
        Query::try_from_uri(request.uri()).ok().map(|Query(signature)| Self { operation, ..signature })
    }

    pub(super) async fn signer(&self, sandboxes: &Sandboxes) -> Result<String> {
        sandboxes.find_by_token(|token| self.is_by(token)).await?.ok_or_else(mismatch)
    }

    pub(super) fn check(&self, sandbox: &Sandbox) -> Result<()> {
        if !self.is_by(&sandbox.access_token) {
            return Err(mismatch());
        }
        if self.signature_expiration.is_some_and(|end| end < Timestamp::now().as_second()) {
            // Word for word as E2B has it.
            return Err(Error::new(StatusCode::UNAUTHORIZED, "signature is already expired"));
        }
        Ok(())
    }

    fn is_by(&self, token: &str) -> bool {
        let Self { path, operation, username, .. } = self;
        let expiry = self.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default();
        let digest = Sha256::digest(format!("{path}:{operation}:{username}:{token}{expiry}"));
        let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(digest));
        // A plus that was not escaped arrives as a space.
        expected.as_bytes().ct_eq(self.signature.replace(' ', "+").as_bytes()).into()
    }
}

fn mismatch() -> Error {
    let message =
        "the signature is not for this path, user and method, or its sandbox is gone: make a new URL";
    Error::new(StatusCode::UNAUTHORIZED, message)
}
