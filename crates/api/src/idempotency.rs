//! The `Idempotency-Key` header.

use aenv_control::{Call, IdempotencyKey};
use aenv_types::Id;
use axum::body::{Body, Bytes};
use axum::http::StatusCode;
use axum::http::response::Parts;
use axum::middleware::Next;
use axum::response::Response;
use serde_json::Value;
use utoipa::IntoParams;

use crate::extract::Buffered;
use crate::{Caller, Error, Result};

#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
#[expect(dead_code, reason = "it only documents the header")]
pub(crate) struct KeyHeader {
    /// For a day, the same request with the same key gives the first reply and does nothing.
    #[param(rename = "Idempotency-Key", min_length = 1, max_length = 255, nullable = false)]
    key: Option<String>,
}

pub(crate) fn key_of(call: &Call) -> Result<Option<IdempotencyKey>> {
    let Some(key) = call.headers().get("idempotency-key") else { return Ok(None) };
    let key = key.to_str().ok().filter(|key| (1..=255).contains(&key.len()));
    let key = key.ok_or_else(|| Error::invalid("an Idempotency-Key is 1 to 255 ASCII characters"))?.into();
    // The JSON is written afresh, so that spacing and the order of keys make no difference.
    let body = call.body();
    let canonical =
        serde_json::from_slice::<Value>(body).map_or(body.to_vec(), |json| json.to_string().into());
    Ok(Some(IdempotencyKey { key, fingerprint: Id::derived(&[call.uri().path().as_bytes(), &canonical]) }))
}

/// A layer for routes that answer 201 with JSON, and that already run on the right node.
pub(crate) async fn once(caller: Caller, Buffered(call): Buffered, next: Next) -> Result<Response> {
    let key = key_of(&call)?;
    let work = async move {
        let (head, body) = next.run(call.map(Body::from)).await.into_parts();
        let body = axum::body::to_bytes(body, usize::MAX).await;
        Ok((head, body.map_err(|error| aenv_control::Error::Internal(error.to_string()))?))
    };
    let record = |(head, body): &(Parts, Bytes)| {
        (head.status == StatusCode::CREATED).then(|| String::from_utf8_lossy(body).into())
    };
    let reply = caller.once(key, work, record).await?;
    Ok(reply.respond(|(head, body)| Response::from_parts(head, body.into())))
}
