//! Finding the sandbox of a signed URL that names none.
//!
//! Given one URL for all sandboxes, E2B's SDKs make such URLs. The only way to their sandbox is to try each token, and
//! anyone may ask for that, so searches have a small budget of their own. One runs at a time, off the runtime's threads.
//! Those that wait together share one reading of the tokens, and a search that finds nothing is followed by a rest.

use std::sync::Arc;
use std::time::Duration;

use aenv_control::parse_sandbox_id;
use aenv_sandbox::Sandboxes;
use aenv_sync::blocking;
use aenv_types::SandboxId;
use axum::http::StatusCode;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::signature::{Signature, Verifier, mismatch};
use crate::{Error, Result};

/// The rest is this many times as long as the search, so wrong signatures take a fifth of one CPU at most.
const REST_FACTOR: u32 = 4;
const QUEUE_TIMEOUT: Duration = Duration::from_secs(30);

/// Sandboxes' IDs, each with its access token.
type Tokens = Arc<Vec<(String, String)>>;

#[derive(Default)]
pub(super) struct Signers(Arc<Mutex<Stored>>);

/// The catalog's tokens, as they were last read. A sandbox never changes its token.
#[derive(Default)]
struct Stored {
    tokens: Tokens,
    read_at: Option<Instant>,
}

impl Signers {
    pub(super) async fn find(&self, sandboxes: &Sandboxes, signature: &Signature) -> Result<SandboxId> {
        let verifier = Arc::new(signature.verifier().ok_or_else(mismatch)?);
        let asked_at = Instant::now();
        let stored = tokio::time::timeout(QUEUE_TIMEOUT, self.0.clone().lock_owned()).await;
        let mut stored = stored.map_err(|_| {
            let message =
                "too many signed URLs wait to be checked: try again, or use the sandbox's own host name";
            Error::new(StatusCode::TOO_MANY_REQUESTS, message)
        })?;
        let all = sandboxes.clone();
        // In a task of its own, so that a client cannot skip the rest by hanging up.
        let search = tokio::spawn(async move {
            let began = Instant::now();
            let found = stored.search(&all, &verifier, asked_at).await;
            if matches!(found, Ok(None)) {
                tokio::time::sleep(began.elapsed() * REST_FACTOR).await;
            }
            found
        });
        let id = parse_sandbox_id(&search.await.map_err(Error::internal)??.ok_or_else(mismatch)?)?;
        // The sandbox may have ended since the tokens were read.
        match sandboxes.get(&id).await {
            Err(aenv_sandbox::Error::NotFound(_) | aenv_sandbox::Error::Ended(..)) => Err(mismatch()),
            _ => Ok(id),
        }
    }
}

impl Stored {
    async fn search(
        &mut self,
        sandboxes: &Sandboxes,
        verifier: &Arc<Verifier>,
        asked_at: Instant,
    ) -> Result<Option<String>> {
        let found = signer_among(self.tokens.clone(), verifier).await?;
        if found.is_some() || self.read_at.is_some_and(|read_at| read_at > asked_at) {
            return Ok(found);
        }
        // This node's running sandboxes are tried first, so that their URLs work while the catalog is down.
        if let Some(id) = signer_among(sandboxes.running_tokens().into(), verifier).await? {
            return Ok(Some(id));
        }
        let read_at = Some(Instant::now());
        *self = Self { tokens: sandboxes.stored_tokens().await?.into(), read_at };
        signer_among(self.tokens.clone(), verifier).await
    }
}

async fn signer_among(tokens: Tokens, verifier: &Arc<Verifier>) -> Result<Option<String>> {
    let verifier = verifier.clone();
    let search = move || tokens.iter().find(|(_, token)| verifier.is_by(token)).map(|(id, _)| id.clone());
    blocking(move || std::io::Result::Ok(search())).await.map_err(Error::internal)
}
