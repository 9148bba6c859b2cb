//! Sending a request to another node. Both bodies stream, and the reply may be an upgrade.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_sync::lock;
use axum::body::Body;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::{Address, Receipt, pinning};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a node is probed while a request waits for its reply.
const PROBE_INTERVAL: Duration = Duration::from_secs(5);
/// Well below the time for which a server keeps an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a node that has left the cluster in good order may take to finish the requests that it was sent.
pub const LEAVE_GRACE: Duration = Duration::from_secs(10);

pub enum Undelivered {
    /// The request was not sent.
    Unsent,
    /// The request may or may not have taken effect.
    Unanswered(String),
}

/// The connections to one node.
pub(crate) struct Link {
    pub(crate) address: Address,
    /// Idle connections, oldest first.
    idle: Mutex<Vec<(SendRequest<Body>, Instant)>>,
    /// Breaks all the connections, which a node that hangs would never close.
    closed: CancellationToken,
}

/// Once both connections have been upgraded, copies between them until they end.
pub async fn relay_upgraded(client: OnUpgrade, server: OnUpgrade) {
    if let Ok((client, server)) = tokio::try_join!(client, server) {
        let _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut TokioIo::new(server)).await;
    }
}

impl Link {
    pub(crate) fn to(address: &Address) -> Arc<Self> {
        Arc::new(Self { address: address.clone(), idle: Mutex::default(), closed: CancellationToken::new() })
    }

    pub(crate) fn close(self: Arc<Self>) {
        tokio::spawn(async move {
            sleep(LEAVE_GRACE).await;
            self.closed.cancel();
        });
    }

    /// Accepts only a response that carries `receipt`. `streams` tracks what is still under way when this returns.
    pub(crate) async fn send(
        self: &Arc<Self>,
        request: Request<Body>,
        receipt: &Receipt,
        streams: &TaskTracker,
    ) -> Result<Response<Body>, Undelivered> {
        let client = request.extensions().get::<OnUpgrade>().cloned();
        let mut response = self.exchange(request, streams).await?;
        if !receipt.is_on(response.headers_mut()) {
            let address = &self.address.authority;
            return Err(Undelivered::Unanswered(format!("what answers at {address} is not that node")));
        }
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client)) = (response.status(), client) {
            let node = hyper::upgrade::on(&mut response);
            streams.spawn(self.closed.clone().run_until_cancelled_owned(relay_upgraded(client, node)));
        }
        Ok(response)
    }

    async fn exchange(
        self: &Arc<Self>,
        mut request: Request<Body>,
        streams: &TaskTracker,
    ) -> Result<Response<Body>, Undelivered> {
        loop {
            let idle = self.take_idle();
            let is_new = idle.is_none();
            let mut sender = match idle {
                Some(sender) => sender,
                None => match timeout(CONNECT_TIMEOUT, self.connect()).await {
                    Ok(Ok(sender)) => sender,
                    _ => return Err(Undelivered::Unsent),
                },
            };
            let outcome = tokio::select! {
                outcome = sender.try_send_request(request) => outcome,
                () = self.until_severed() => return Err(Undelivered::Unanswered("it cannot be reached any more".into())),
            };
            match outcome {
                Ok(response) => {
                    streams.spawn(self.clone().keep(sender));
                    return Ok(response.map(Body::new));
                }
                Err(mut failure) => match failure.take_message() {
                    Some(_) if is_new => return Err(Undelivered::Unsent),
                    Some(unsent) => request = unsent,
                    None => return Err(Undelivered::Unanswered(failure.into_error().to_string())),
                },
            }
        }
    }

    /// Returns once the node cannot be reached. TCP would take a quarter of an hour to notice, and a plain timeout will
    /// not do, because some replies take as long.
    async fn until_severed(&self) {
        let mut failures = 0;
        while failures < 2 {
            sleep(PROBE_INTERVAL).await;
            failures = match timeout(CONNECT_TIMEOUT, TcpStream::connect(&self.address.authority)).await {
                Ok(Ok(_)) => 0,
                // A node that is stopping refuses connections, but still finishes its replies.
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => 0,
                _ => failures + 1,
            };
        }
    }

    fn take_idle(&self) -> Option<SendRequest<Body>> {
        let mut idle = lock(&self.idle);
        idle.retain(|(_, since)| since.elapsed() < IDLE_TIMEOUT);
        idle.pop().map(|(sender, _)| sender)
    }

    /// Puts a connection back in the pool once both bodies have passed.
    async fn keep(self: Arc<Self>, mut sender: SendRequest<Body>) {
        if sender.ready().await.is_ok() {
            lock(&self.idle).push((sender, Instant::now()));
        }
    }

    async fn connect(&self) -> io::Result<SendRequest<Body>> {
        let stream = TcpStream::connect(&self.address.authority).await?;
        stream.set_nodelay(true)?;
        // Keepalives detect a node that is cut off from this one alone, and so keeps its lease.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(15))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(5))?;
        let stream = match self.address.certificate.clone() {
            Some(certificate) => {
                let name = ServerName::from(stream.peer_addr()?.ip());
                let connector = pinning::connector(Some(certificate)).map_err(io::Error::other)?;
                Either::Right(connector.connect(name, stream).await?)
            }
            None => Either::Left(stream),
        };
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(sender)
    }
}
