//! Sending a request to another node. Both bodies stream, and the reply may be an upgrade.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_types::Id;
use axum::body::Body;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use rustix::net::sockopt;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio_util::either::Either;
use tokio_util::sync::CancellationToken;

use crate::seal::seal;
use crate::{Address, Cluster, Hop, lock, pinning};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// While a reply is awaited.
const CHECK_EVERY: Duration = Duration::from_secs(5);
/// Well within the time for which a server keeps an idle connection.
const KEPT_FOR: Duration = Duration::from_secs(30);
/// A node that has left in good order may still be finishing what it was sent.
pub const PARTING: Duration = Duration::from_secs(10);

pub enum Undelivered {
    /// Here it is back, and nothing has come of it.
    Unsent(Box<Request<Body>>),
    /// It may or may not have had its effect.
    Unanswered(String),
}

/// The connections to one node.
pub(crate) struct Link {
    pub(crate) address: Address,
    /// The longest idle first.
    idle: Mutex<Vec<(SendRequest<Body>, Instant)>>,
    /// Breaks them all, since a node that hangs would not.
    closed: CancellationToken,
}

impl Cluster {
    pub async fn send(
        &self,
        to: &Id,
        hop: &Hop,
        mut request: Request<Body>,
    ) -> Result<Response<Body>, Undelivered> {
        if !self.has(to) {
            let _ = self.look_again().await;
        }
        let Some(link) = lock(&self.peers).get(to).map(|peer| peer.link.clone()) else {
            return Err(Undelivered::Unsent(request.into()));
        };
        let receipt = seal(&self.secret, to, hop, &mut request);
        let client = request.extensions().get::<OnUpgrade>().cloned();
        let mut response = link.exchange(request).await.inspect_err(|_| self.shun(to))?;
        if !receipt.is_on(response.headers_mut()) {
            self.shun(to);
            let stranger = format!("what answers at {} is not that node", link.address.authority);
            return Err(Undelivered::Unanswered(stranger));
        }
        if let (StatusCode::SWITCHING_PROTOCOLS, Some(client)) = (response.status(), client) {
            let node = hyper::upgrade::on(&mut response);
            tokio::spawn(link.closed.clone().run_until_cancelled_owned(relay_upgraded(client, node)));
        }
        Ok(response)
    }

    /// For the routes that only nodes may call. Returns the body of a success.
    pub async fn get(&self, from: &Id, target: &str) -> Option<Body> {
        let request = Request::get(target).body(Body::empty()).ok()?;
        let response = self.send(from, &Hop::default(), request).await.ok()?;
        response.status().is_success().then(|| response.into_body())
    }

    /// Until its next heartbeat.
    pub(crate) fn shun(&self, node: &Id) {
        lock(&self.peers).entry(node.clone()).and_modify(|peer| peer.is_unreachable = true);
    }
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
            tokio::time::sleep(PARTING).await;
            self.closed.cancel();
        });
    }

    async fn exchange(self: &Arc<Self>, mut request: Request<Body>) -> Result<Response<Body>, Undelivered> {
        loop {
            let idle = self.take_idle();
            let is_new = idle.is_none();
            let mut sender = match idle {
                Some(sender) => sender,
                None => match tokio::time::timeout(CONNECT_TIMEOUT, self.connect()).await {
                    Ok(Ok(sender)) => sender,
                    _ => return Err(Undelivered::Unsent(request.into())),
                },
            };
            let outcome = tokio::select! {
                outcome = sender.try_send_request(request) => outcome,
                () = self.until_severed() => return Err(Undelivered::Unanswered("it cannot be reached any more".into())),
            };
            match outcome {
                Ok(response) => {
                    tokio::spawn(self.clone().keep(sender));
                    return Ok(response.map(Body::new));
                }
                Err(mut failure) => match failure.take_message() {
                    Some(unsent) if is_new => return Err(Undelivered::Unsent(unsent.into())),
                    Some(unsent) => request = unsent,
                    None => return Err(Undelivered::Unanswered(failure.into_error().to_string())),
                },
            }
        }
    }

    /// TCP would go on resending a request for a quarter of an hour, and a reply may rightly take as long.
    async fn until_severed(&self) {
        let mut failures = 0;
        while failures < 2 {
            tokio::time::sleep(CHECK_EVERY).await;
            failures = match tokio::time::timeout(
                CONNECT_TIMEOUT,
                TcpStream::connect(&self.address.authority),
            )
            .await
            {
                Ok(Ok(_)) => 0,
                // One that is stopping still finishes its replies.
                Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => 0,
                _ => failures + 1,
            };
        }
    }

    fn take_idle(&self) -> Option<SendRequest<Body>> {
        let mut idle = lock(&self.idle);
        idle.retain(|(_, since)| since.elapsed() < KEPT_FOR);
        idle.pop().map(|(sender, _)| sender)
    }

    /// Once both bodies have passed.
    async fn keep(self: Arc<Self>, mut sender: SendRequest<Body>) {
        if sender.ready().await.is_ok() {
            lock(&self.idle).push((sender, Instant::now()));
        }
    }

    async fn connect(&self) -> io::Result<SendRequest<Body>> {
        let stream = TcpStream::connect(&self.address.authority).await?;
        stream.set_nodelay(true)?;
        // For a node that is cut off from this one alone, and so keeps its lease.
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, Duration::from_secs(15))?;
        sockopt::set_tcp_keepintvl(&stream, Duration::from_secs(5))?;
        let stream = match self.address.certificate.clone() {
            Some(certificate) => {
                let name = ServerName::from(stream.peer_addr()?.ip());
                Either::Right(
                    pinning::connector(certificate).map_err(io::Error::other)?.connect(name, stream).await?,
                )
            }
            None => Either::Left(stream),
        };
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        tokio::spawn(self.closed.clone().run_until_cancelled_owned(connection.with_upgrades()));
        Ok(sender)
    }
}
