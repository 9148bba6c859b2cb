//! The way to a guest's agent. The guest is hostile, so every control reply is bounded in size and time.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use aenv_net::Namespace;
use aenv_protocol::AGENT_PORT;
use aenv_protocol::control::{Identity, MOUNT_PATH, Mount, WAKE_PATH, Wake};
use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::body::{Body, Incoming};
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use serde::Serialize;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

/// Enough for a boot on a busy, emulated host.
const PATIENCE: Duration = Duration::from_secs(120);
/// The guest's clock is behind by at most the time that setting it took.
const CLOCK_TOLERANCE: Duration = Duration::from_millis(250);

#[derive(Clone)]
pub struct Agent {
    namespace: Arc<Namespace>,
    stopped: CancellationToken,
}

impl Agent {
    pub(crate) fn new(namespace: Arc<Namespace>) -> Self {
        Self { namespace, stopped: CancellationToken::new() }
    }

    /// Breaks every connection, which a stopped guest would never close.
    pub(crate) fn disconnect(&self) {
        self.stopped.cancel();
    }

    /// Sends a user's request on a connection of its own. Both bodies stream.
    pub async fn send<B>(&self, request: Request<B>) -> Result<Response<Incoming>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let connecting = self.stopped.run_until_cancelled(self.namespace.connect_to_guest(AGENT_PORT));
        self.exchange(connecting.await.context("the sandbox stopped")??, request).await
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
                self.control(stream, WAKE_PATH, &Wake { now, entropy, identity: identity.clone() }).await?;
                if sent.elapsed() < CLOCK_TOLERANCE {
                    break;
                }
            }
            Ok(())
        };
        bounded(waking).await
    }

    pub(crate) async fn mount(&self, request: &Mount) -> Result<()> {
        bounded(async { self.control(self.connect_when_ready().await, MOUNT_PATH, request).await }).await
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

    async fn control(&self, stream: TcpStream, path: &str, message: &impl Serialize) -> Result<()> {
        let body = Full::new(Bytes::from(serde_json::to_vec(message)?));
        let response =
            self.exchange(stream, Request::post(path).header("host", "sandbox").body(body)?).await?;
        let status = response.status();
        let reply =
            Limited::new(response.into_body(), 4096).collect().await.map_err(anyhow::Error::from_boxed)?;
        ensure!(status.is_success(), "the guest answered {path} with {}", reply.to_bytes().escape_ascii());
        Ok(())
    }

    async fn exchange<B>(&self, stream: TcpStream, request: Request<B>) -> Result<Response<Incoming>>
    where
        B: Body<Data: Send, Error: Into<Box<dyn std::error::Error + Send + Sync>>> + Send + 'static,
    {
        let (mut sender, connection) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(self.stopped.clone().run_until_cancelled_owned(connection));
        Ok(sender.send_request(request).await?)
    }
}

async fn bounded(work: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(PATIENCE, work)
        .await
        .unwrap_or_else(|_| Err(anyhow!("the guest did not answer within {PATIENCE:?}")))
}
