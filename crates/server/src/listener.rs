//! The server's one port. With TLS on it still takes plain HTTP from its own host, whose commands need no certificate.

use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::Scheme;
use axum::Router;
use axum::extract::ConnectInfo;
use axum::serve::Listener;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UnixListener};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;
use tokio_util::io::InspectReader;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::unread;

#[derive(Clone, Copy)]
pub(crate) struct Limits {
    pub(crate) connections: usize,
    /// Limits a TLS handshake, and the wait for each request's headers. An idle connection is therefore closed
    /// after this long.
    header_timeout: Duration,
}

/// The timeout is not a whole number of minutes, or a client that calls once a minute would race with the close.
pub(crate) const LIMITS: Limits = Limits { connections: 16_384, header_timeout: Duration::from_secs(75) };

/// How long a client that is refused has to read why.
const LINGER: Duration = Duration::from_secs(2);
/// The first byte of every TLS connection, and of no HTTP request.
const HANDSHAKE_RECORD: u8 = 22;
const USE_TLS: &str = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"code\":400,\"message\":\"this server needs TLS: use an https:// URL\"}";
const TOO_MANY_CONNECTIONS: &str = "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\nretry-after: 1\r\n\
    connection: close\r\n\r\n\
    {\"code\":503,\"message\":\"the server has reached its limit of connections: try again, and reuse or close yours\"}";

type Connection = Either<TcpStream, TlsStream<TcpStream>>;

/// Accepts and serves connections until it is closed.
#[derive(Clone, Default)]
pub(crate) struct Serving {
    closing: CancellationToken,
    http_tasks: TaskTracker,
    connections: TaskTracker,
}

impl Serving {
    pub(crate) async fn serve(
        self,
        mut socket: TcpListener,
        tls: Option<TlsAcceptor>,
        routes: Router,
        limits: Limits,
    ) {
        let permits = Arc::new(Semaphore::new(limits.connections));
        // axum's `accept` retries after a failure, such as a lack of descriptors.
        while let Some((stream, _)) = self.closing.run_until_cancelled(Listener::accept(&mut socket)).await {
            let Ok(permit) = permits.clone().try_acquire_owned() else {
                tokio::spawn(refuse(stream, TOO_MANY_CONNECTIONS));
                continue;
            };
            let (serving, tls, routes) = (self.clone(), tls.clone(), routes.clone());
            self.http_tasks.spawn(async move {
                let _ = set_socket_options(&stream);
                let (connection, scheme) = match tls {
                    Some(tls) => timeout(limits.header_timeout, negotiate_tls(stream, tls)).await??,
                    None => (Either::Left(stream), Scheme::Http),
                };
                serving.serve_http(connection, Some(permit), scheme, routes, limits.header_timeout).await
            });
        }
    }

    /// Serves the requests that retired workers forward. They have no limit here, because those workers counted them.
    pub(crate) async fn serve_local(self, mut socket: UnixListener, routes: Router) {
        loop {
            let (stream, _) = Listener::accept(&mut socket).await;
            let http_connection =
                self.clone().serve_http(stream, None, Scheme::Http, routes.clone(), LIMITS.header_timeout);
            self.http_tasks.spawn(http_connection);
        }
    }

    /// Waits until every connection has closed, upgraded ones included. Nothing may be accepting more.
    pub(crate) async fn until_no_connections(&self) {
        for tracker in [&self.http_tasks, &self.connections] {
            tracker.close();
            tracker.wait().await;
        }
    }

    /// Stops taking requests, and waits up to `grace` for those that are under way.
    pub(crate) async fn close(&self, grace: Duration) {
        self.closing.cancel();
        self.http_tasks.close();
        let _ = timeout(grace, self.http_tasks.wait()).await;
    }

    async fn serve_http(
        self,
        connection: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        permit: Option<OwnedSemaphorePermit>,
        scheme: Scheme,
        routes: Router,
        header_timeout: Duration,
    ) -> io::Result<()> {
        // The connection itself keeps these, because after an upgrade it outlives this task.
        let held = (permit, self.connections.token());
        let connection = InspectReader::new(connection, move |_| _ = &held);
        let routes = TowerToHyperService::new(routes);
        let service = service_fn(|mut request| {
            request.extensions_mut().insert(ConnectInfo(scheme));
            unread::answer(routes.clone(), request)
        });
        let mut http = http1::Builder::new();
        http.timer(TokioTimer::new()).header_read_timeout(header_timeout);
        let mut http_connection =
            pin!(http.serve_connection(TokioIo::new(connection), service).with_upgrades());
        if let Some(outcome) = self.closing.run_until_cancelled(&mut http_connection).await {
            return outcome.map_err(io::Error::other);
        }
        http_connection.as_mut().graceful_shutdown();
        http_connection.await.map_err(io::Error::other)
    }
}

fn set_socket_options(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // A client that vanished would otherwise hold its stream, and stall its command, for ever.
    sockopt::set_socket_keepalive(stream, true)?;
    Ok(sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?)
}

async fn negotiate_tls(stream: TcpStream, tls: TlsAcceptor) -> io::Result<(Connection, Scheme)> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first == [HANDSHAKE_RECORD] {
        return Ok((Either::Right(tls.accept(stream).await?), Scheme::Https));
    }
    let peer = stream.peer_addr()?.ip();
    if peer.to_canonical().is_loopback() || peer == stream.local_addr()?.ip() {
        return Ok((Either::Left(stream), Scheme::Http));
    }
    refuse(stream, USE_TLS).await?;
    Err(io::ErrorKind::ConnectionRefused.into())
}

async fn refuse(mut stream: TcpStream, reply: &str) -> io::Result<()> {
    stream.write_all(reply.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing on an unread request would reset the connection, and lose the reply.
    timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await?.map(drop)
}

#[cfg(test)]
mod tests {
    use std::net::SocketAddr;

    use tokio::io::AsyncReadExt;

    use super::*;

    async fn listen(limits: Limits) -> SocketAddr {
        let socket = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = socket.local_addr().unwrap();
        tokio::spawn(Serving::default().serve(socket, None, Router::new(), limits));
        address
    }

    async fn ask(address: SocketAddr, request: &str) -> String {
        let (mut stream, mut reply) = (TcpStream::connect(address).await.unwrap(), String::new());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream.read_to_string(&mut reply).await.unwrap();
        reply
    }

    #[tokio::test]
    async fn a_connection_too_many_is_told_so_until_another_ends() {
        const REQUEST: &str = "GET / HTTP/1.0\r\n\r\n";
        let address = listen(Limits { connections: 1, ..LIMITS }).await;
        let first = TcpStream::connect(address).await.unwrap();
        assert_eq!(ask(address, REQUEST).await, TOO_MANY_CONNECTIONS);
        drop(first);
        while ask(address, REQUEST).await == TOO_MANY_CONNECTIONS {}
        assert!(ask(address, REQUEST).await.contains("404"));
    }

    #[tokio::test]
    async fn a_refused_request_whose_body_comes_late_keeps_its_connection() {
        let mut stream = TcpStream::connect(listen(LIMITS).await).await.unwrap();
        stream.write_all(b"POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n").await.unwrap();
        tokio::time::sleep(Duration::from_millis(50)).await;
        stream.write_all(b"{}GET / HTTP/1.0\r\n\r\n").await.unwrap();
        let mut replies = String::new();
        stream.read_to_string(&mut replies).await.unwrap();
        assert_eq!(replies.matches("404 Not Found").count(), 2, "{replies}");
    }

    #[tokio::test]
    async fn a_refused_request_whose_body_is_not_worth_reading_is_told_that_its_connection_ends() {
        let address = listen(LIMITS).await;
        for headers in ["content-length: 99999999", "content-length: 2\r\nexpect: 100-continue"] {
            let reply = ask(address, &format!("POST / HTTP/1.1\r\n{headers}\r\n\r\n")).await;
            assert!(reply.starts_with("HTTP/1.1 404") && reply.contains("connection: close"), "{reply}");
        }
    }

    #[tokio::test]
    async fn headers_that_never_end_lose_their_connection() {
        let address = listen(Limits { header_timeout: Duration::from_millis(50), ..LIMITS }).await;
        assert_eq!(ask(address, "GET / HTTP/1.1\r\nhost: a").await, "");
    }
}
