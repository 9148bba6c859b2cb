//! A request with an idempotency key runs once. Repeating it gives the first reply again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Claim, ProjectCatalog};
use aenv_machine::{Machines, Subject};
use aenv_sync::InUse;
use aenv_types::Id;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use jiff::Timestamp;
use tokio::sync::{Mutex, OwnedMutexGuard};
use tokio::time::{sleep, timeout};

use crate::{Error, Reply, Result};

/// How long a repeat waits for the first request. No request takes this long.
const FIRST_REQUEST_TIMEOUT: Duration = Duration::from_secs(600);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct IdempotencyKey {
    pub key: String,
    /// A hash of the request. Using the key with a different request is an error.
    pub fingerprint: Id,
}

#[derive(Default)]
pub(crate) struct Idempotency {
    /// A lock for each key in use, on which a repeat waits while the first request runs.
    gates: InUse<Id, Mutex<()>>,
}

impl Idempotency {
    pub(crate) async fn run<T>(
        &self,
        machines: &Machines,
        catalog: ProjectCatalog,
        IdempotencyKey { key, fingerprint }: IdempotencyKey,
        work: impl Future<Output = Result<T>>,
        record: impl FnOnce(&T) -> Option<String>,
    ) -> Result<Reply<T>> {
        let name = Id::derived(&[catalog.project().as_str().as_bytes(), key.as_bytes()]);
        // After a reload, the first request may still be running in the old process.
        let _lock = machines.inventory().locks().lock(Subject::Request(&name)).await;
        let turn = timeout(FIRST_REQUEST_TIMEOUT, self.gates.get_or(name, Arc::default).lock_owned()).await;
        let turn = turn.map_err(|_| {
            Error::unavailable("this Idempotency-Key's first request has not ended: try again")
        })?;
        let began = Instant::now();
        loop {
            match catalog.claim(&key, fingerprint.as_str(), Timestamp::now()).await? {
                Claim::Granted => break,
                Claim::UnderWay if began.elapsed() < FIRST_REQUEST_TIMEOUT => sleep(POLL_INTERVAL).await,
                Claim::UnderWay | Claim::Unsettled => return Err(Error::OutcomeUnknown),
                Claim::Mismatch => return Err(Error::IdempotencyMismatch),
                Claim::Answered(json) => {
                    let response = (StatusCode::CREATED, [(CONTENT_TYPE, "application/json")], json);
                    return Ok(Reply::Answered(response.into_response()));
                }
            }
        }
        let outcome = work.await;
        let reply = outcome.as_ref().ok().and_then(record);
        settle(catalog, key, reply, turn).await;
        outcome.map(Reply::Done)
    }
}

/// Records the reply, or frees the key if there is none. If the catalog fails, this keeps trying in the background,
/// because a key that is never settled cannot be used for a day.
async fn settle(catalog: ProjectCatalog, key: String, reply: Option<String>, turn: OwnedMutexGuard<()>) {
    if catalog.settle(&key, reply.as_deref()).await.is_err() {
        tokio::spawn(async move {
            let _repeats_wait = turn;
            while catalog.settle(&key, reply.as_deref()).await.is_err() {
                sleep(POLL_INTERVAL).await;
            }
        });
    }
}
