//! Signed URLs, which let their holder read or write one file without the sandbox's token.

use aenv_types::Sandbox;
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

    pub(super) fn check(&self, sandbox: &Sandbox) -> Result<()> {
        if !self.verifier().is_some_and(|verifier| verifier.is_by(&sandbox.access_token)) {
            return Err(mismatch());
        }
        if self.signature_expiration.is_some_and(|end| end < Timestamp::now().as_second()) {
            // Clients expect exactly E2B's words here.
            return Err(Error::new(StatusCode::UNAUTHORIZED, "signature is already expired"));
        }
        Ok(())
    }

    /// Returns `None` if no token could have made the signature.
    pub(super) fn verifier(&self) -> Option<Verifier> {
        let Self { path, operation, username, .. } = self;
        // A plus that was not escaped arrives as a space.
        let encoded = self.signature.strip_prefix("v1_")?.replace(' ', "+");
        Some(Verifier {
            digest: BASE64_STANDARD_NO_PAD.decode(encoded).ok()?.try_into().ok()?,
            before_token: Sha256::new_with_prefix(format!("{path}:{operation}:{username}:")),
            after_token: self.signature_expiration.map(|end| format!(":{end}")).unwrap_or_default(),
        })
    }
}

/// Tries tokens, each in the same short time however long the path is.
pub(super) struct Verifier {
    digest: [u8; 32],
    before_token: Sha256,
    after_token: String,
}

impl Verifier {
    pub(super) fn is_by(&self, token: &str) -> bool {
        let digest = self.before_token.clone().chain_update(token).chain_update(&self.after_token).finalize();
        digest[..].ct_eq(&self.digest).into()
    }
}

pub(super) fn mismatch() -> Error {
    let message =
        "the signature is not for this path, user and method, or its sandbox is gone: make a new URL";
    Error::new(StatusCode::UNAUTHORIZED, message)
}
