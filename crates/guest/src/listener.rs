//! The agent's listening socket.

use std::io;
use std::net::SocketAddr;

use aenv_guest_protocol::link::GATEWAY;
use axum::extract::connect_info::Connected;
use axum::serve::IncomingStream;
use tokio::net::{TcpListener, TcpStream};

use crate::process::Socket;

/// The agent runs commands as anyone and checks no token, so the guest's own processes must not reach it.
pub(crate) struct HostOnly(pub(crate) TcpListener);

impl axum::serve::Listener for HostOnly {
    type Io = TcpStream;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (TcpStream, SocketAddr) {
        loop {
            let (stream, peer) = axum::serve::Listener::accept(&mut self.0).await;
            if peer.ip() == GATEWAY.address {
                let _ = stream.set_nodelay(true);
                return (stream, peer);
            }
        }
    }

    fn local_addr(&self) -> io::Result<SocketAddr> {
        self.0.local_addr()
    }
}

impl Connected<IncomingStream<'_, HostOnly>> for Socket {
    fn connect_info(stream: IncomingStream<'_, HostOnly>) -> Self {
        Self::of(stream.io())
    }
}
