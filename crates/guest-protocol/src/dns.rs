//! DNS messages over UDP and TCP, for the host's resolver and the guest's.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

pub const PORT: u16 = 53;
pub const MAX_AT_ONCE: usize = 32;
/// How long to wait for each upstream resolver.
pub const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(3);
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
/// A parser follows any number of compression pointers, so a long message could keep it busy.
const MAX_QUERY: usize = 512;

#[derive(Clone, Copy)]
pub enum Transport {
    Udp,
    Tcp,
}

pub struct Server(UdpSocket, TcpListener);

impl Server {
    pub fn new(udp: std::net::UdpSocket, tcp: std::net::TcpListener) -> io::Result<Self> {
        udp.set_nonblocking(true)?;
        tcp.set_nonblocking(true)?;
        Ok(Self(UdpSocket::from_std(udp)?, TcpListener::from_std(tcp)?))
    }

    /// Answers queries for as long as the future is polled.
    pub async fn serve<F>(&self, answer: impl Fn(Vec<u8>, Transport) -> F + Sync)
    where
        F: Future<Output = Option<Vec<u8>>> + Send,
    {
        let (Self(socket, listener), answer) = (self, &answer);
        let queries = stream::repeat(()).then(|()| async {
            let mut query = Vec::with_capacity(MAX_QUERY);
            socket.recv_buf_from(&mut query).await.map(|(_, client)| (query, client))
        });
        let reply = |received: io::Result<(Vec<u8>, SocketAddr)>| async move {
            if let Ok((query, client)) = received
                && let Some(answer) = answer(query, Transport::Udp).await
            {
                let _ = socket.send_to(&answer, client).await;
            }
        };
        let serve = |accepted: io::Result<(TcpStream, SocketAddr)>| async move {
            let Ok((mut stream, _)) = accepted else { return sleep(UPSTREAM_TIMEOUT).await };
            // A socket that waited for a stopped peer's FIN would keep the namespace alive.
            let _ = stream.set_zero_linger();
            while let Ok(Ok(query)) = timeout(IDLE_TIMEOUT, read_message(&mut stream)).await
                && let Some(answer) = answer(query[..query.len().min(MAX_QUERY)].into(), Transport::Tcp).await
                && write_message(&mut stream, &answer).await.is_ok()
            {}
        };
        let connections = stream::repeat(()).then(|()| listener.accept());
        // Without the boxes, the compiler cannot tell that this future may move between threads.
        let over_udp = queries.for_each_concurrent(MAX_AT_ONCE, reply).boxed();
        let over_tcp = connections.for_each_concurrent(MAX_AT_ONCE, serve).boxed();
        tokio::join!(over_udp, over_tcp);
    }
}

/// Sends a query, and returns the reply. This has no time limit.
pub async fn exchange(server: IpAddr, query: &[u8], transport: Transport) -> io::Result<Vec<u8>> {
    match transport {
        Transport::Udp => {
            let any: IpAddr =
                if server.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
            let socket = UdpSocket::bind((any, 0)).await?;
            socket.connect((server, PORT)).await?;
            socket.send(query).await?;
            let mut reply = Vec::with_capacity(4096);
            socket.recv_buf(&mut reply).await.map(|_| reply)
        }
        Transport::Tcp => {
            let mut stream = TcpStream::connect((server, PORT)).await?;
            write_message(&mut stream, query).await?;
            read_message(&mut stream).await
        }
    }
}

async fn read_message(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await?.into()];
    stream.read_exact(&mut message).await.map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> io::Result<()> {
    let length = u16::try_from(message.len()).map_err(io::Error::other)?;
    stream.write_all(&[&length.to_be_bytes(), message].concat()).await
}
