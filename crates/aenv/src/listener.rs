//! The server's one port. With TLS on it still takes plain HTTP from its own host, whose commands need no certificate.

use std::io;

use std::time::Duration;

use aenv_api::Scheme;
use axum::Router;
use axum::serve::ListenerExt;
use rustix::net::sockopt;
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

struct Listener {
    socket: TcpListener,
    tls: Option<TlsAcceptor>,
    /// Apart from the accepting, so that a slow client holds up no other.
    handshakes: JoinSet<Option<(Connection, Scheme)>>,
}

pub(crate) async fn serve(socket: TcpListener, tls: Option<TlsAcceptor>, routes: Router) -> io::Result<()> {
    // axum passes on an address of any type only from a tapped listener.
    let listener = Listener { socket, tls, handshakes: JoinSet::new() }.tap_io(|_| ());
    axum::serve(listener, routes.into_make_service_with_connect_info::<Scheme>()).await
}

impl axum::serve::Listener for Listener {
    type Io = Connection;
    type Addr = Scheme;

    async fn accept(&mut self) -> (Connection, Scheme) {
        loop {
            tokio::select! {
                (stream, _) = axum::serve::Listener::accept(&mut self.socket) => {
                    let _ = tune(&stream);
                    let Some(tls) = self.tls.clone() else { return (Either::Left(stream), Scheme::Http) };
                    let handshake = tokio::time::timeout(HANDSHAKE_PATIENCE, greet(stream, tls));
                    self.handshakes.spawn(async { handshake.await.ok()?.ok() });
                }
                Some(outcome) = self.handshakes.join_next() => {
                    if let Ok(Some(connection)) = outcome {
                        return connection;
                    }
                }
            }
        }
    }

    fn local_addr(&self) -> io::Result<Scheme> {
        Ok(if self.tls.is_some() { Scheme::Https } else { Scheme::Http })
    }
}

fn tune(stream: &TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    // A client that vanished would otherwise hold its stream, and stall its command, for ever.
    sockopt::set_socket_keepalive(stream, true)?;
    Ok(sockopt::set_tcp_keepidle(stream, Duration::from_secs(60))?)
}

async fn greet(mut stream: TcpStream, tls: TlsAcceptor) -> io::Result<(Connection, Scheme)> {
    let mut first = [0];
    stream.peek(&mut first).await?;
    if first == [HANDSHAKE_RECORD] {
        return Ok((Either::Right(tls.accept(stream).await?), Scheme::Https));
    }
    let peer = stream.peer_addr()?.ip();
    if peer.to_canonical().is_loopback() || peer == stream.local_addr()?.ip() {
        return Ok((Either::Left(stream), Scheme::Http));
    }
    stream.write_all(USE_TLS.as_bytes()).await?;
    stream.shutdown().await?;
    // Closing on an unread request would reset the connection, and lose the reply.
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await?;
    Err(io::ErrorKind::ConnectionRefused.into())
}
