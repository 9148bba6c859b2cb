//! The proxy for the connections that a sandbox's rules redirect. It judges them by the name that they ask for.

mod http;
mod opening;
mod socket;
mod upstream;

use std::collections::HashMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddrV4;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::link::GATEWAY;
use aenv_net::PROXY_PORT;
use aenv_sync::lock;
use aenv_types::SocksProxy;
use futures_util::future::pending;
use rustls::ServerConfig;
use tokio::io::{AsyncRead, AsyncWrite, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

pub use self::opening::Opening;
use self::socket::Socket;
pub(crate) use self::upstream::SystemRoots;
use self::upstream::Upstream;
pub use self::upstream::parse_roots;
use crate::filter::{Filter, Rules};

/// A guest's further connections wait. Each takes two descriptors of a process that all guests share.
const MAX_CONNECTIONS: usize = 1024;
const MAX_CERTIFICATES: usize = 64;
/// If a guest is silent for this long, its protocol may be one in which the server speaks first.
const GREETING_DELAY: Duration = Duration::from_millis(100);
const OPENING_TIMEOUT: Duration = Duration::from_secs(60);
const BUFFER_SIZE: usize = 32 << 10;

trait Stream: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Stream for T {}

struct Proxy {
    filter: Arc<Filter>,
    roots: Arc<SystemRoots>,
    /// By the name, and by the certificate of the authority.
    servers: Mutex<HashMap<(String, String), Arc<ServerConfig>>>,
}

/// One of the guest's connections.
struct Connection {
    proxy: Arc<Proxy>,
    target: SocketAddrV4,
    /// The proxy that it leaves through.
    socks: Option<Box<SocksProxy>>,
    /// What it was last admitted as, so that a new policy can judge it again.
    admitted: Mutex<Option<Admitted>>,
}

struct Admitted {
    name: Option<String>,
    /// It is TLS that passes unread, so its requests can get no headers.
    is_sealed: bool,
}

/// Binds the socket at once, and serves for as long as the future is polled.
pub(crate) fn serve(filter: Arc<Filter>, roots: Arc<SystemRoots>) -> io::Result<impl Future<Output = ()>> {
    let listener = filter.namespace.listen(PROXY_PORT)?;
    let proxy = Arc::new(Proxy { filter, roots, servers: Mutex::default() });
    Ok(async move {
        let mut connections = JoinSet::new();
        loop {
            tokio::select! {
                Some(_) = connections.join_next() => {}
                accepted = listener.accept(), if connections.len() < MAX_CONNECTIONS => match accepted {
                    Ok((stream, _)) => drop(connections.spawn(carry(proxy.clone(), stream))),
                    Err(_) => sleep(GREETING_DELAY).await,
                },
            }
        }
    })
}

/// A failure resets the guest's connection, as the network would.
async fn carry(proxy: Arc<Proxy>, stream: TcpStream) -> io::Result<()> {
    let target = socket2::SockRef::from(&stream).original_dst_v4().ok().and_then(|it| it.as_socket_ipv4());
    let guest = Socket::new(stream)?;
    let target =
        target.filter(|target| *target.ip() != GATEWAY.address).ok_or(ErrorKind::PermissionDenied)?;
    let filter = proxy.filter.clone();
    let mut changes = filter.rules.subscribe();
    let socks = changes.borrow().policy.socks.clone();
    let connection = Arc::new(Connection { proxy, target, socks, admitted: Mutex::default() });
    tokio::select! {
        biased;
        _ = changes.wait_for(|rules| !connection.may_go_on(rules)) => Ok(()),
        () = filter.forgotten.notified() => Ok(()),
        outcome = connection.serve(guest) => outcome,
    }
}

impl Connection {
    async fn serve(self: &Arc<Self>, mut guest: Socket) -> io::Result<()> {
        let is_strict = !self.rules(|rules| rules.policy.admits_any_name(self.target));
        let mut upstream = Upstream::new(self.clone());
        let opening = if is_strict || self.rules(|rules| rules.policy.has_domains()) {
            self.read_opening(&mut guest, &mut upstream).await?
        } else {
            Opening::Other
        };
        let address = self.target.ip().to_string();
        let (name, is_sealed) = match opening {
            Opening::Http { .. } if is_strict => {
                return http::serve(self.clone(), guest, upstream, None).await;
            }
            Opening::Http { host } => (host, false),
            Opening::Tls { server_name: Some(name) }
                if self.rules(|it| it.policy.headers_for(&name).is_some()) =>
            {
                self.admit(Some(&name), false)?;
                let guest = TlsAcceptor::from(self.server_for(&name)?).accept(guest);
                let guest = timeout(OPENING_TIMEOUT, guest).await??;
                return http::serve(self.clone(), guest, upstream, Some(name)).await;
            }
            Opening::Tls { server_name } => (server_name.or(Some(address)), true),
            // A web server may understand what the proxy does not, so on its ports nothing else passes for a name.
            Opening::Other if self.is_web() => (Some(address), false),
            Opening::Ssh | Opening::Other => (None, false),
        };
        self.admit(name.as_deref(), is_sealed)?;
        relay(guest, upstream.take(name.as_deref()).await?).await
    }

    /// Reads as much as tells what the connection is. Those bytes stay to be read again.
    async fn read_opening(&self, guest: &mut Socket, upstream: &mut Upstream) -> io::Result<Opening> {
        let greeted = async {
            if self.is_web() || !self.rules(|rules| rules.policy.admits(None, self.target, &rules.resolved)) {
                return pending().await;
            }
            sleep(GREETING_DELAY).await;
            upstream.until_greeting().await
        };
        tokio::select! {
            biased;
            read = guest.read_ahead() => drop(read?),
            greeted = greeted => return greeted.map(|()| Opening::Other),
        }
        timeout(OPENING_TIMEOUT, async {
            loop {
                if let Some(opening) = Opening::of(guest.unread()) {
                    return Ok(opening);
                } else if guest.read_ahead().await? == 0 {
                    return Ok(Opening::Other);
                }
            }
        })
        .await?
    }

    fn is_web(&self) -> bool {
        matches!(self.target.port(), 80 | 443)
    }

    fn rules<T>(&self, read: impl FnOnce(&Rules) -> T) -> T {
        read(&self.proxy.filter.rules.borrow())
    }

    fn admit(&self, name: Option<&str>, is_sealed: bool) -> io::Result<()> {
        // The rules stay borrowed, so that no change comes between the verdict and the note of it.
        self.rules(|Rules { policy, resolved, .. }| {
            if policy.admits(name, self.target, resolved) {
                *lock(&self.admitted) = Some(Admitted { name: name.map(Into::into), is_sealed });
                return Ok(());
            }
            let host = name.map_or(self.target.ip().to_string(), Into::into);
            let destination = format!("{host}:{}", self.target.port());
            self.proxy.filter.refusals.note(&destination);
            Err(io::Error::new(
                ErrorKind::PermissionDenied,
                format!("the sandbox's rules do not allow {destination}"),
            ))
        })
    }

    fn may_go_on(&self, Rules { policy, resolved, .. }: &Rules) -> bool {
        let is_still_admitted = |Admitted { name, is_sealed }: &Admitted| {
            let needs_headers = name.as_ref().is_some_and(|name| policy.headers_for(name).is_some());
            policy.admits(name.as_deref(), self.target, resolved) && !(*is_sealed && needs_headers)
        };
        let is_same_route =
            |own: &SocksProxy, new: &SocksProxy| (&own.host, own.port) == (&new.host, new.port);
        let has_same_route = match (&self.socks, &policy.socks) {
            (Some(own), Some(new)) => is_same_route(own, new),
            (own, new) => own.is_none() && new.is_none(),
        };
        has_same_route && lock(&self.admitted).as_ref().is_none_or(is_still_admitted)
    }

    fn server_for(&self, name: &str) -> io::Result<Arc<ServerConfig>> {
        let authority = self.rules(|rules| rules.credentials.authority.clone()).ok_or(ErrorKind::NotFound)?;
        let key = (name.to_owned(), authority.certificate.clone());
        let mut servers = lock(&self.proxy.servers);
        if let Some(server) = servers.get(&key) {
            return Ok(server.clone());
        } else if servers.len() == MAX_CERTIFICATES {
            servers.clear();
        }
        Ok(servers.entry(key).insert_entry(authority.server_for(name)?).get().clone())
    }
}

async fn relay(mut guest: impl Stream, mut upstream: impl Stream) -> io::Result<()> {
    copy_bidirectional_with_sizes(&mut guest, &mut upstream, BUFFER_SIZE, BUFFER_SIZE).await.map(drop)
}
