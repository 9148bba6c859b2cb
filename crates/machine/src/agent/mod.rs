//! The way to a guest's agent and ports.

mod container;
mod open_commands;
mod process;
mod requests;

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use aenv_guest_protocol::{AGENT_PORT, control};
use aenv_net::Namespace;
use aenv_sync::lock;
use anyhow::{Result, ensure};
use hyper::body::{Body, Incoming};
use hyper::header::{CONNECTION, UPGRADE};
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

pub use self::open_commands::OpenCommands;
pub use self::process::Running;
pub use self::requests::{AgentError, MAX_REPLY};
use crate::locks::{Locks, Subject};

/// How long the agent may take to answer. It is enough for a boot on a busy, emulated host.
const AGENT_TIMEOUT: Duration = Duration::from_secs(120);

pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

#[derive(Clone)]
pub struct Agent {
    namespace: Arc<Namespace>,
    stopped: CancellationToken,
    /// When a caller last came. Each clone of the agent, except the link's own, stands for a call under way.
    last_call: Arc<Mutex<Instant>>,
    old_calls: OldCalls,
    unresponsive: Arc<Notify>,
    commands: Arc<OpenCommands>,
}

/// Tells whether a process from before a reload still has calls open to this guest. The number is its namespace's.
type OldCalls = (Arc<Locks>, u32);

impl Agent {
    pub(crate) fn new(namespace: Arc<Namespace>, old_calls: OldCalls) -> Self {
        let last_call = Arc::new(Instant::now().into());
        Self {
            namespace,
            stopped: CancellationToken::new(),
            last_call,
            old_calls,
            unresponsive: Arc::default(),
            commands: Arc::default(),
        }
    }

    /// The same guest's, with none of this one's calls.
    pub(crate) fn renewed(&self) -> Self {
        Self { commands: self.commands.clone(), ..Self::new(self.namespace.clone(), self.old_calls.clone()) }
    }

    pub(crate) fn namespace(&self) -> &Arc<Namespace> {
        &self.namespace
    }

    pub fn commands(&self) -> &Arc<OpenCommands> {
        &self.commands
    }

    pub fn note_call(&self) {
        *lock(&self.last_call) = Instant::now();
    }

    pub fn calls(&self) -> Calls {
        Calls { last: Arc::downgrade(&self.last_call), old: self.old_calls.clone() }
    }

    /// The same agent, for a caller who only watches the guest and must not keep it awake.
    #[must_use]
    pub fn unnoticed(self) -> Self {
        Self { last_call: Arc::new(Instant::now().into()), ..self }
    }

    pub(crate) fn disconnect_on_drop(&self) -> DropGuard {
        self.stopped.clone().drop_guard()
    }

    pub fn has_stopped(&self) -> bool {
        self.stopped.is_cancelled()
    }

    /// Runs `work` until it ends or the sandbox stops.
    pub async fn while_running<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.stopped.run_until_cancelled(work).await
    }

    /// Returns at the next [`Self::fail_calls`].
    pub fn until_unresponsive(&self) -> impl Future<Output = ()> + use<> {
        self.unresponsive.clone().notified_owned()
    }

    /// Tells the calls that are open that the agent has stopped answering.
    pub fn fail_calls(&self) {
        self.unresponsive.notify_waiters();
    }

    /// A port where nothing listens refuses the connection.
    pub async fn connect(&self, port: u16, try_loopback: bool) -> io::Result<Box<dyn Stream>> {
        let connecting = async {
            match self.namespace.connect_to_guest(port).await {
                Err(refusal) if refusal.kind() == ErrorKind::ConnectionRefused && port != AGENT_PORT => {
                    let path = if try_loopback { control::TUNNEL_PATH } else { control::SERVICE_TUNNEL_PATH };
                    self.tunnel(path, port).await.map_err(|_| refusal)
                }
                direct => Ok(Box::new(direct?) as Box<dyn Stream>),
            }
        };
        self.while_running(timeout(AGENT_TIMEOUT, connecting))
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

    async fn tunnel(&self, path: &str, port: u16) -> Result<Box<dyn Stream>> {
        let request = Request::post(path).header(CONNECTION, "upgrade").header(UPGRADE, "tcp");
        let request = request.header("host", "sandbox").body(port.to_string())?;
        let response = self.exchange(self.namespace.connect_to_guest(AGENT_PORT).await?, request).await?;
        ensure!(response.status() == StatusCode::SWITCHING_PROTOCOLS, "the port is closed");
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }
}

/// Watches the calls to an agent, without being one.
#[derive(Clone)]
pub struct Calls {
    last: Weak<Mutex<Instant>>,
    old: OldCalls,
}

impl Calls {
    /// How long there has been no call, or `None` while one is under way.
    pub fn quiet_for(&self) -> Option<Duration> {
        let (locks, number) = &self.old;
        let is_quiet = self.last.strong_count() == 1 && !locks.is_held_elsewhere(Subject::Calls(*number));
        self.last().filter(|_| is_quiet).map(|last| last.elapsed())
    }

    /// When the last call came, unless the machine is gone.
    pub fn last(&self) -> Option<Instant> {
        self.last.upgrade().map(|last| *lock(&last))
    }
}
