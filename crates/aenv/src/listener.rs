//! The server's one port. With TLS on it still takes plain HTTP from loopback, so local commands need no certificate.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

const HANDSHAKE_PATIENCE: Duration = Duration::from_secs(30);
/// What a TLS connection starts with, and no HTTP request does.
const HANDSHAKE_RECORD: u8 = 22;
const USE_TLS: &str = "HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n\
    {\"code\":400,\"message\":\"this server needs TLS: use an https:// URL\"}";

type Connection = Either<TcpStream, TlsStream<TcpStream>>;

pub(crate) struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    /// Apart from the accepting, so that a slow client holds up no other.
    handshakes: JoinSet<Option<(Connection, SocketAddr)>>,
}

impl Listener {
    pub(crate) fn new(socket: TcpListener, tls: Option<TlsAcceptor>) -> Self {
        Self { socket, tls, handshakes: JoinSet::new() }
    }
}

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Connection, SocketAddr) {
        loop {
            tokio::select! {
                (stream, peer) = axum::serve::Listener::accept(&mut self.socket) => {
                    let _ = stream.set_nodelay(true);
                    let Some(tls) = self.tls.clone() else { return (Either::Left(stream), peer) };
                    let handshake = tokio::time::timeout(HANDSHAKE_PATIENCE, greet(stream, peer, tls));
                    self.handshakes.spawn(async move { Some((handshake.await.ok()?.ok()?, peer)) });
                }
                Some(outcome) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = outcome {
                        return connection;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.socket.local_addr()
    }
}

async fn greet(mut stream: TcpStream, peer: SocketAddr, tls: TlsAcceptor) -> io::Result<Connection> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first == [HANDSHAKE_RECORD] {
        return tls.accept(stream).await.map(Either::Right);
    }
    if peer.ip().to_canonical().is_loopback() {
        return Ok(Either::Left(stream));
    }
    stream.write_all(USE_TLS.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing on an unread request would reset the connection, and lose the reply.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
    Err(io::ErrorKind::ConnectionRefused.into())
}
