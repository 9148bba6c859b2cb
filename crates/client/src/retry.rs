//! Requests that ride out a restart of the server.

use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
use reqwest::{RequestBuilder, Response, StatusCode};

use crate::connection::Connection;

/// This is longer than the server's longest poll. It catches a connection that has died silently.
const REPLY_TIMEOUT: Duration = Duration::from_secs(90);
/// Enough for a server to restart.
const RETRY_TIMEOUT: Duration = Duration::from_secs(120);
const TRANSIENT: [StatusCode; 4] = [
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

/// Retries an idempotent request while its failures may be transient, and returns the reply's body.
///
/// A server that has never been reached is more likely a wrong address than a restart, so that fails at once.
pub(super) async fn with_retries(
    server: &Connection,
    mut has_connected: bool,
    request: impl Fn() -> RequestBuilder,
) -> Result<Bytes> {
    let mut failing_since = None;
    loop {
        let failure = match server.exchange(request().timeout(REPLY_TIMEOUT)).await {
            Ok(response) if response.status().is_success() => match response.bytes().await {
                Ok(body) => return Ok(body),
                Err(error) => error.into(),
            },
            Ok(response) if TRANSIENT.contains(&response.status()) => server.refusal(response).await,
            Ok(response) => return Err(server.refusal(response).await),
            Err(error) if !has_connected && is_unsent(&error) => return Err(error),
            Err(error) => error,
        };
        has_connected = true;
        back_off(*failing_since.get_or_insert_with(Instant::now), failure).await?;
    }
}

/// For a request that must not arrive twice: it is repeated only while no connection can be made.
pub(super) async fn when_reachable(
    server: &Connection,
    request: impl Fn() -> RequestBuilder,
) -> Result<Response> {
    let began = Instant::now();
    loop {
        match server.send(request()).await {
            Err(error) if is_unsent(&error) => back_off(began, error).await?,
            outcome => return outcome,
        }
    }
}

fn is_unsent(error: &anyhow::Error) -> bool {
    error.downcast_ref().is_some_and(reqwest::Error::is_connect)
}

/// Waits before the next try, or gives up with `failure`.
async fn back_off(failing_since: Instant, failure: anyhow::Error) -> Result<()> {
    let waited = failing_since.elapsed();
    if waited > RETRY_TIMEOUT {
        return Err(failure);
    }
    tokio::time::sleep((waited / 4).clamp(Duration::from_millis(20), Duration::from_secs(1))).await;
    Ok(())
}
