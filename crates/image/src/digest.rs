//! Content digests, and checking bytes against them.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::error::{Error, Result};

/// `sha256:` and 64 lowercase hex digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, derive_more::Display)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        Self::from_hash(Sha256::new_with_prefix(bytes))
    }

    pub fn of_stream(input: impl Read) -> Result<Self> {
        Hashing::new(input).finish()
    }

    fn from_hash(hash: Sha256) -> Self {
        Self(format!("sha256:{:x}", hash.finalize()))
    }

    pub fn hex(&self) -> &str {
        &self.0["sha256:".len()..]
    }

    pub(crate) fn expect(&self, actual: &Self, what: &str) -> Result<()> {
        if self == actual {
            return Ok(());
        }
        Err(Error::Invalid(format!(
            "digest mismatch: {what} should be {self} but is {actual}; it is damaged, so get the image again"
        )))
    }
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let text = text.to_ascii_lowercase();
        match text.strip_prefix("sha256:") {
            Some(hex) if hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => {
                Ok(Self(text))
            }
            _ => Err(Error::Invalid(format!("{text:?} is not a digest: write sha256: and 64 hex digits"))),
        }
    }
}

/// Hashes what passes through it.
pub(crate) struct Hashing<R> {
    inner: R,
    hash: Sha256,
    /// An error from `inner`. Without it, a broken transfer would be reported as a damaged archive.
    failure: Option<String>,
}

impl<R: Read> Hashing<R> {
    pub(crate) fn new(inner: R) -> Self {
        Self { inner, hash: Sha256::new(), failure: None }
    }

    /// Reads the rest, and returns the digest of everything.
    pub(crate) fn finish(mut self) -> Result<Digest> {
        if self.failure.is_none() {
            let _ = io::copy(&mut self, &mut io::sink());
        }
        match self.failure {
            Some(why) => Err(Error::Registry(format!("a layer's transfer broke off: {why}; try again"))),
            None => Ok(Digest::from_hash(self.hash)),
        }
    }
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.inner.read(buffer).inspect_err(|error| self.failure = Some(error.to_string()))?;
        self.hash.update(&buffer[..length]);
        Ok(length)
    }
}
