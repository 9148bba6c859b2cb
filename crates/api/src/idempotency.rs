//! Requests with an `Idempotency-Key` run once. Repeating one gives the first reply again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Claim, ProjectCatalog};
use aenv_sandbox::Subject;
use aenv_sync::InUse;
use aenv_types::{Id, Project};
use axum::body::Body;
use axum::extract::Request;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::{Mutex, OwnedMutexGuard};
use utoipa::IntoParams;

use crate::extract::read_body;
use crate::{Caller, Error, Result};

/// For the first request. Longer than any takes.
const TIMEOUT: Duration = Duration::from_secs(600);
const BETWEEN_LOOKS: Duration = Duration::from_millis(200);

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only documents the header")]
pub(crate) struct KeyHeader {
    /// For a day, the same request with the same key gives the first reply and does nothing.
    #[param(rename = "Idempotency-Key", min_length = 1, max_length = 255, nullable = false)]
    key: Option<String>,
}

/// An idempotency key, and whose it is.
type OwnKey = (Project, String);

#[derive(Default)]
pub struct Idempotency {
    /// A repeat waits here while the first request runs.
    gates: InUse<OwnKey, Mutex<()>>,
}

impl Idempotency {
    async fn run(
        &self,
        catalog: &ProjectCatalog,
        key: &str,
        fingerprint: &str,
        work: impl Future<Output = Response>,
    ) -> Result<Response> {
        let gate = self.gates.get_or((catalog.project().clone(), key.into()), Arc::default);
        let turn = tokio::time::timeout(TIMEOUT, gate.lock_owned()).await;
        let turn = turn.map_err(|_| {
            Error::unavailable("this Idempotency-Key's first request has not ended: try again")
        })?;
        let began = Instant::now();
        let claim = loop {
            match catalog.claim(key, fingerprint, Timestamp::now()).await? {
                Claim::UnderWay if began.elapsed() < TIMEOUT => tokio::time::sleep(BETWEEN_LOOKS).await,
                claim => break claim,
            }
        };
        let reply = match claim {
            Claim::Answered(reply) => reply,
            Claim::Mismatch => {
                let message = "this Idempotency-Key came with another request before: use a new key";
                return Err(Error::new(StatusCode::UNPROCESSABLE_ENTITY, message)
                    .with_code("idempotency_request_mismatch"));
            }
            Claim::Unsettled | Claim::UnderWay => {
                let message = "the server stopped during this Idempotency-Key's request: look for its result in the \
                    lists, or use a new key";
                return Err(
                    Error::new(StatusCode::CONFLICT, message).with_code("idempotency_outcome_unknown")
                );
            }
            Claim::Granted => {
                let response = work.await;
                if response.status() != StatusCode::CREATED {
                    settle(catalog.clone(), key.into(), None, turn).await;
                    return Ok(response);
                }
                let (head, body) = response.into_parts();
                let reply = axum::body::to_bytes(body, usize::MAX).await.map_err(Error::internal)?;
                settle(catalog.clone(), key.into(), Some(String::from_utf8_lossy(&reply).into()), turn).await;
                return Ok(Response::from_parts(head, reply.into()));
            }
        };
        Ok((StatusCode::CREATED, [(CONTENT_TYPE, "application/json")], reply).into_response())
    }
}

/// Goes on in the background if the catalog fails, or the key would be of no use for a day.
async fn settle(catalog: ProjectCatalog, key: String, reply: Option<String>, turn: OwnedMutexGuard<()>) {
    if catalog.settle(&key, reply.as_deref()).await.is_err() {
        tokio::spawn(async move {
            let _repeats_wait = turn;
            while catalog.settle(&key, reply.as_deref()).await.is_err() {
                tokio::time::sleep(BETWEEN_LOOKS).await;
            }
        });
    }
}

/// For routes that answer 201 with JSON.
pub(crate) async fn once(caller: Caller, request: Request, next: Next) -> Result<Response> {
    let Some(key) = request.headers().get("idempotency-key") else { return Ok(next.run(request).await) };
    let key = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
    let key =
        key.ok_or_else(|| Error::invalid("an Idempotency-Key is 1 to 255 ASCII characters"))?.to_owned();

    let (parts, body) = request.into_parts();
    let body = read_body(body).await?;
    // Written afresh, so that spacing and the order of keys make no difference.
    let canonical =
        serde_json::from_slice::<Value>(&body).map_or(body.to_vec(), |json| json.to_string().into());
    let fingerprint = Id::derived(&[parts.uri.path().as_bytes(), &canonical]);
    let work = next.run(Request::from_parts(parts, Body::from(body)));
    // In a task of its own: it is the client that hung up that will ask again.
    tokio::spawn(async move {
        // After a reload, the first request may still be under way in the old process.
        let name = Id::derived(&[caller.catalog.project().as_str().as_bytes(), key.as_bytes()]);
        let _lock = caller.locks().lock(Subject::Request(&name)).await;
        caller.idempotency().run(&caller.catalog, &key, fingerprint.as_str(), work).await
    })
    .await
    .map_err(Error::internal)?
}
