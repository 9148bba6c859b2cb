//! The way to a guest's agent and ports. The guest is hostile, so every control reply is bounded in size and time.

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use aenv_net::Namespace;
use aenv_protocol::control::{self, Activity, Identity, Mount, Remark, Usage, Wake};
use aenv_protocol::{AGENT_PORT, connect};
use anyhow::{Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::lock;

/// Enough for a boot on a busy, emulated host.
const PATIENCE: Duration = Duration::from_secs(120);
/// For what a running agent answers from its memory.
const QUESTION_PATIENCE: Duration = Duration::from_secs(20);
const SYNC_PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const LARGEST_REPLY: usize = 1 << 20;
/// The guest's clock is behind by at most the time that setting it took.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

/// A request that the guest has answered with a failure.
#[derive(Debug, thiserror::Error)]
#[error("the guest answered {path} with {text}")]
pub(crate) struct Rebuff {
    path: String,
    text: String,
    reply: Option<connect::Error>,
}

impl Rebuff {
    /// What the agent has said, if `error` is that.
    pub(crate) fn within(error: &anyhow::Error) -> Option<&connect::Error> {
        error.downcast_ref::<Self>()?.reply.as_ref()
    }
}

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

#[derive(Clone)]
pub struct Agent {
    namespace: Arc<Namespace>,
    stopped: CancellationToken,
    /// When a caller last came. Each copy but the machine's own stands for a call under way.
    last_call: Arc<Mutex<Instant>>,
}

impl Agent {
    pub(crate) fn new(namespace: Arc<Namespace>) -> Self {
        Self { namespace, stopped: CancellationToken::new(), last_call: Arc::new(Instant::now().into()) }
    }

    pub(crate) fn note_call(&self) {
        *lock(&self.last_call) = Instant::now();
    }

    pub(crate) fn calls(&self) -> Calls {
        Calls(Arc::downgrade(&self.last_call))
    }

    /// Breaks every connection, which a stopped guest would never close.
    pub(crate) fn disconnect(&self) {
        self.stopped.cancel();
    }

    /// Runs `work` until it ends or the sandbox stops.
    pub async fn while_running<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stopped.run_until_cancelled(work).await
    }

    /// A port where nothing listens refuses the connection.
    pub async fn connect(&self, port: u16, try_loopback: bool) -> io::Result<Box<dyn Stream>> {
        let connecting = async {
            match self.namespace.connect_to_guest(port).await {
                Err(refusal) if refusal.kind() == ErrorKind::ConnectionRefused && try_loopback => {
                    self.tunnel(port).await.map_err(|_| refusal)
                }
                direct => Ok(Box::new(direct?) as Box<dyn Stream>),
            }
        };
        self.while_running(timeout(PATIENCE, connecting))
            .await
            .ok_or_else(|| io::Error::other("the sandbox stopped"))??
    }

    /// Makes `request` the only one on `stream`. Both bodies stream, and the response may be an upgrade.
    pub async fn exchange<B>(&self, stream: impl Stream, request: Request<B>) -> Result<Response<Incoming>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        let agent = self.clone();
        tokio::spawn(async move { agent.while_running(connection.with_upgrades()).await });
        Ok(sender.send_request(request).await?)
    }

    /// Gives the guest the time, fresh entropy and its identity, as soon as it answers.
    pub(crate) async fn wake(&self, identity: &Identity) -> Result<()> {
        let waking = async {
            // A guest's first answer is slow, while its pages fault in.
            for _ in 0..5 {
                let stream = self.connect_when_ready().await;
                let mut entropy = [0; 32];
                getrandom::fill(&mut entropy).map_err(anyhow::Error::msg)?;
                let (sent, now) = (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH)?);
                let wake = Wake { now, entropy, identity: identity.clone() };
                self.control(stream, control::WAKE_PATH, &wake, LARGEST_REPLY).await?;
                if sent.elapsed() < CLOCK_TOLERANCE {
                    break;
                }
            }
            Ok(())
        };
        bounded(PATIENCE, waking).await
    }

    pub(crate) async fn mount(&self, request: &Mount) -> Result<()> {
        self.command(control::MOUNT_PATH, request).await
    }

    pub(crate) async fn freeze(&self) -> Result<()> {
        self.command(control::FREEZE_PATH, &()).await
    }

    /// Says whether all that the guest has written so far is now on its disk.
    pub(crate) async fn sync(&self) -> bool {
        bounded(SYNC_PATIENCE, self.command(control::SYNC_PATH, &())).await.is_ok()
    }

    pub(crate) async fn activity(&self) -> Result<Activity> {
        self.question(control::ACTIVITY_PATH).await
    }

    pub(crate) async fn health(&self) -> Result<()> {
        self.journal().await.map(drop)
    }

    pub(crate) async fn journal(&self) -> Result<Vec<Remark>> {
        self.question(control::JOURNAL_PATH).await
    }

    pub(crate) async fn usage(&self) -> Result<Vec<Usage>> {
        self.question(control::USAGE_PATH).await
    }

    pub(crate) async fn export(&self) -> Result<Incoming> {
        self.post(control::EXPORT_PATH, "null".to_owned()).await
    }

    /// For a reply that streams. A refusal becomes the agent's message.
    pub(crate) async fn post<B>(&self, path: &str, body: B) -> Result<Incoming>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let request = Request::post(path).header("host", "sandbox").body(body)?;
        let response = self.exchange(self.connect(AGENT_PORT, false).await?, request).await?;
        let status = response.status();
        if status.is_success() {
            return Ok(response.into_body());
        }
        let refusal = serde_json::from_slice::<connect::Error>(&whole(response, LARGEST_REPLY).await?);
        Err(refusal.map_or_else(|_| anyhow!("the guest answered {status}"), |error| anyhow!(error.message)))
    }

    async fn command(&self, path: &str, message: &impl Serialize) -> Result<()> {
        let asking =
            async { self.control(self.connect_when_ready().await, path, message, LARGEST_REPLY).await };
        bounded(PATIENCE, asking).await.map(drop)
    }

    async fn question<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        // Its connection closes a moment after the reply, and must not pass for a call until then.
        let unnoticed = Self { last_call: Arc::new(Instant::now().into()), ..self.clone() };
        unnoticed.ask(path, &(), QUESTION_PATIENCE, LARGEST_REPLY).await
    }

    pub(crate) async fn ask<T: DeserializeOwned>(
        &self,
        path: &str,
        message: &impl Serialize,
        patience: Duration,
        largest: usize,
    ) -> Result<T> {
        let asking =
            async { self.control(self.connect(AGENT_PORT, false).await?, path, message, largest).await };
        Ok(serde_json::from_slice(&bounded(patience, asking).await?)?)
    }

    async fn tunnel(&self, port: u16) -> Result<Box<dyn Stream>> {
        let request =
            Request::post(control::TUNNEL_PATH).header(CONNECTION, "upgrade").header(UPGRADE, "tcp");
        let request = request.header("host", "sandbox").body(port.to_string())?;
        let response = self.exchange(self.namespace.connect_to_guest(AGENT_PORT).await?, request).await?;
        ensure!(response.status() == StatusCode::SWITCHING_PROTOCOLS, "the port is closed");
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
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
        largest: usize,
    ) -> Result<Bytes> {
        let body = Full::new(Bytes::from(serde_json::to_vec(message)?));
        let response =
            self.exchange(stream, Request::post(path).header("host", "sandbox").body(body)?).await?;
        let status = response.status();
        let reply = whole(response, largest).await?;
        if status.is_success() {
            return Ok(reply);
        }
        let text = reply[..reply.len().min(1000)].escape_ascii().to_string();
        Err(Rebuff { path: path.into(), text, reply: serde_json::from_slice(&reply).ok() }.into())
    }
}

/// Watches the calls to an agent, without being one.
#[derive(Clone)]
pub(crate) struct Calls(Weak<Mutex<Instant>>);

impl Calls {
    /// How long there has been none. While one is under way, nothing.
    pub(crate) fn quiet_for(&self) -> Option<Duration> {
        (self.0.strong_count() == 1).then(|| self.last())?.map(|last| last.elapsed())
    }

    /// When one last came, unless the machine is gone.
    pub(crate) fn last(&self) -> Option<Instant> {
        self.0.upgrade().map(|last| *lock(&last))
    }
}

async fn whole(response: Response<Incoming>, largest: usize) -> Result<Bytes> {
    let reply = Limited::new(response.into_body(), largest).collect().await;
    Ok(reply.map_err(anyhow::Error::from_boxed)?.to_bytes())
}

async fn bounded<T>(patience: Duration, work: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(patience, work)
        .await
        .unwrap_or_else(|_| Err(anyhow!("the guest did not answer within {patience:?}")))
}
