//! What the server asks of an agent. The guest is hostile, so every reply is bounded in size and time.

use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use aenv_guest_protocol::control::{self, Activity, Identity, LogEntry, Usage, Wake, Woken};
use aenv_guest_protocol::{AGENT_PORT, connect};
use anyhow::{Result, anyhow};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::http::request::Builder;
use hyper::{Request, Response};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::{AGENT_TIMEOUT, Agent, Stream};

/// For what a running agent answers from its memory.
const QUESTION_TIMEOUT: Duration = Duration::from_secs(20);
const SYNC_TIMEOUT: Duration = Duration::from_secs(30);
pub const MAX_REPLY: usize = 1 << 20;
/// The guest's clock is behind by at most the time that the request spent on its way.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

/// A request that the guest has answered with a failure.
#[derive(Debug, thiserror::Error)]
#[error("the guest answered {path} with {text}")]
pub struct AgentError {
    path: String,
    text: String,
    reply: Option<connect::Error>,
}

impl AgentError {
    /// What the agent has said, if `error` is that.
    pub fn within(error: &anyhow::Error) -> Option<&connect::Error> {
        error.downcast_ref::<Self>()?.reply.as_ref()
    }
}

impl Agent {
    /// Gives the guest the time, fresh entropy and its identity, as soon as it answers. Returns [`Woken::has_setup`].
    pub(crate) async fn wake(&self, identity: &Identity, has_slept: bool) -> Result<bool> {
        self.commands.add_variables(&identity.env);
        let waking = async {
            let mut last_error = Duration::MAX;
            loop {
                let stream = self.connect_when_ready().await;
                let mut entropy = [0; 32];
                getrandom::fill(&mut entropy).map_err(anyhow::Error::msg)?;
                let (sent, now) = (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH)?);
                let wake = Wake { now, entropy, identity: identity.clone(), has_slept };
                let reply = self.control(stream, control::WAKE_PATH, &wake, MAX_REPLY).await?;
                let Woken { time_spent, has_setup } = serde_json::from_slice(&reply).unwrap_or_default();
                // A guest's first answer is slow, while its pages fault in. On a busy host, they all are.
                let error = sent.elapsed().saturating_sub(time_spent);
                if error < CLOCK_TOLERANCE || error > last_error / 2 {
                    return Ok(has_setup);
                }
                last_error = error;
            }
        };
        bounded(AGENT_TIMEOUT, waking).await
    }

    /// Says whether all that the guest has written so far is now on its disk.
    pub async fn sync(&self) -> bool {
        bounded(SYNC_TIMEOUT, self.command(control::SYNC_PATH, &())).await.is_ok()
    }

    pub async fn activity(&self) -> Result<Activity> {
        self.question(control::ACTIVITY_PATH).await
    }

    pub async fn health(&self) -> Result<()> {
        self.journal().await.map(drop)
    }

    /// Returns once the agent has answered, or its connection has failed. This has no time limit.
    pub async fn ping(&self) {
        let _ = self.send(Request::get("/health"), String::new()).await;
    }

    pub async fn journal(&self) -> Result<Vec<LogEntry>> {
        self.question(control::JOURNAL_PATH).await
    }

    pub async fn usage(&self) -> Result<Vec<Usage>> {
        self.question(control::USAGE_PATH).await
    }

    /// For a reply that streams. A refusal becomes the agent's message.
    pub(crate) async fn post<B>(&self, path: &str, body: B) -> Result<Incoming>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        self.send(Request::post(path), body).await
    }

    pub(super) async fn send<B>(&self, request: Builder, body: B) -> Result<Incoming>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let request = request.header("host", "sandbox").body(body)?;
        let response = self.exchange(self.connect(AGENT_PORT, false).await?, request).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let refusal = serde_json::from_slice::<connect::Error>(&whole(response, MAX_REPLY).await?);
        Err(refusal.map_or_else(|_| anyhow!("the guest answered {status}"), |error| anyhow!(error.message)))
    }

    /// Waits for the guest to be up, and expects no reply but success.
    pub(crate) async fn command(&self, path: &str, message: &impl Serialize) -> Result<()> {
        let asking = async { self.control(self.connect_when_ready().await, path, message, MAX_REPLY).await };
        bounded(AGENT_TIMEOUT, asking).await.map(drop)
    }

    async fn question<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        // Its connection closes a moment after the reply, and must not pass for a call until then.
        self.clone().unnoticed().ask(path, &(), QUESTION_TIMEOUT, MAX_REPLY).await
    }

    pub async fn ask<T: DeserializeOwned>(
        &self,
        path: &str,
        message: &impl Serialize,
        limit: Duration,
        max_bytes: usize,
    ) -> Result<T> {
        let asking =
            async { self.control(self.connect(AGENT_PORT, false).await?, path, message, max_bytes).await };
        Ok(serde_json::from_slice(&bounded(limit, asking).await?)?)
    }

    async fn connect_when_ready(&self) -> TcpStream {
        // A guest that is not yet up loses the SYN, and TCP would wait a second to send another.
        let mut wait = Duration::from_millis(100);
        loop {
            match timeout(wait, self.namespace.connect_to_guest(AGENT_PORT)).await {
                Ok(Ok(stream)) => return stream,
                Ok(Err(_)) => tokio::time::sleep(Duration::from_millis(5)).await,
                Err(_) => wait = wait.mul_f32(1.25),
            }
        }
    }

    async fn control(
        &self,
        stream: impl Stream,
        path: &str,
        message: &impl Serialize,
        max_bytes: usize,
    ) -> Result<Bytes> {
        let body = Full::new(Bytes::from(serde_json::to_vec(message)?));
        let response =
            self.exchange(stream, Request::post(path).header("host", "sandbox").body(body)?).await?;
        whole(accepted(path, response).await?, max_bytes).await
    }
}

/// Turns a response that reports a failure into an [`AgentError`].
pub(super) async fn accepted(path: &str, response: Response<Incoming>) -> Result<Response<Incoming>> {
    if response.status().is_success() || response.status().is_informational() {
        return Ok(response);
    }
    let reply = whole(response, MAX_REPLY).await?;
    let text = reply[..reply.len().min(1000)].escape_ascii().to_string();
    Err(AgentError { path: path.into(), text, reply: serde_json::from_slice(&reply).ok() }.into())
}

async fn whole(response: Response<Incoming>, max_bytes: usize) -> Result<Bytes> {
    let reply = Limited::new(response.into_body(), max_bytes).collect().await;
    Ok(reply.map_err(anyhow::Error::from_boxed)?.to_bytes())
}

async fn bounded<T>(limit: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(limit, work).await.unwrap_or_else(|_| Err(anyhow!("the guest did not answer within {limit:?}")))
}
