//! The proxy's own connections. They start in the VM's namespace, so the host's rules and limits hold for them too.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use aenv_sync::blocking;
use aenv_types::SocksProxy;
use futures_util::StreamExt;
use futures_util::future::ready;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::TcpSocket;
use tokio::sync::OnceCell;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_socks::TargetAddr;
use tokio_socks::tcp::Socks5Stream;
use tokio_util::io::{ReaderStream, StreamReader};

use super::socket::Socket;
use super::{BUFFER_SIZE, Connection, Stream};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(60);

/// The host's trusted authorities. They are read when they are first needed.
#[derive(Default)]
pub(crate) struct SystemRoots(OnceCell<TlsConnector>);

impl SystemRoots {
    async fn connector(&self) -> io::Result<&TlsConnector> {
        let load = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            connector(roots)
        };
        self.0.get_or_try_init(|| blocking(load)).await
    }
}

/// Returns `None` unless `pem` has certificates, and all are well-formed.
pub fn parse_roots(pem: &str) -> Option<RootCertStore> {
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(pem.trim_start_matches('\u{FEFF}').as_bytes()) {
        roots.add(certificate.ok()?).ok()?;
    }
    (!roots.is_empty()).then_some(roots)
}

fn connector(roots: RootCertStore) -> io::Result<TlsConnector> {
    let builder = ClientConfig::builder_with_provider(aenv_tls::provider().into());
    let builder = builder.with_safe_default_protocol_versions().map_err(io::Error::other)?;
    Ok(Arc::new(builder.with_root_certificates(roots).with_no_client_auth()).into())
}

/// The way to one connection's target.
pub(super) struct Upstream {
    connection: Arc<Connection>,
    /// A stream that was opened before the guest had spoken.
    early: Option<BufReader<Box<dyn Stream>>>,
}

impl Upstream {
    pub(super) fn new(connection: Arc<Connection>) -> Self {
        Self { connection, early: None }
    }

    /// Connects, and waits until the server sends something or closes.
    pub(super) async fn until_greeting(&mut self) -> io::Result<()> {
        let stream = BufReader::new(self.take(None).await?);
        self.early.insert(stream).fill_buf().await.map(drop)
    }

    /// Returns a stream on which nothing has been sent. `name` is the one that the guest has asked for.
    pub(super) async fn take(&mut self, name: Option<&str>) -> io::Result<Box<dyn Stream>> {
        if let Some(early) = self.early.take() {
            return Ok(Box::new(early));
        }
        let connection = &*self.connection;
        let connecting = async {
            match &connection.socks {
                Some(socks) => through_socks(connection, socks, name).await,
                None => connect(connection, connection.target.into()).await,
            }
        };
        timeout(CONNECT_TIMEOUT, connecting).await?
    }

    /// Like [`Self::take`], with TLS to a server that has proved to be `name`.
    pub(super) async fn take_secure(&mut self, name: &str) -> io::Result<Box<dyn Stream>> {
        let stream = self.take(Some(name)).await?;
        secure(self.connection.proxy.roots.connector().await?, name, stream).await
    }
}

async fn connect(connection: &Connection, target: SocketAddr) -> io::Result<Box<dyn Stream>> {
    let socket = connection.proxy.filter.namespace.enter(TcpSocket::new_v4)?;
    Ok(Box::new(Socket::new(socket.connect(target).await?)?))
}

async fn secure(
    connector: &TlsConnector,
    name: &str,
    stream: Box<dyn Stream>,
) -> io::Result<Box<dyn Stream>> {
    let name = ServerName::try_from(name.to_owned()).map_err(io::Error::other)?;
    let (reader, writer) =
        tokio::io::split(timeout(CONNECT_TIMEOUT, connector.connect(name, stream)).await??);
    // Many servers close without TLS's last message, and their own clients take that for the end too.
    let is_end =
        |read: &io::Result<_>| read.as_ref().is_err_and(|error| error.kind() == ErrorKind::UnexpectedEof);
    let chunks =
        ReaderStream::with_capacity(reader, BUFFER_SIZE).take_while(move |read| ready(!is_end(read)));
    Ok(Box::new(tokio::io::join(StreamReader::new(chunks), writer)))
}

async fn through_socks(
    connection: &Connection,
    socks: &SocksProxy,
    name: Option<&str>,
) -> io::Result<Box<dyn Stream>> {
    let mut addresses = tokio::net::lookup_host((socks.host.as_str(), socks.port)).await?;
    let mut stream =
        connect(connection, addresses.find(SocketAddr::is_ipv4).ok_or(ErrorKind::NotFound)?).await?;
    if let Some(tls) = &socks.tls {
        let connector = match &tls.roots {
            Some(pem) => &connector(parse_roots(pem).ok_or(ErrorKind::InvalidData)?)?,
            None => connection.proxy.roots.connector().await?,
        };
        stream = secure(connector, tls.server_name.as_ref().unwrap_or(&socks.host), stream).await?;
    }
    let target = connection.target;
    let (name, password) = connection.rules(|rules| {
        // Only a name that has resolved to the address is passed on, so that the firewall's verdict is about the same host.
        let mut known = rules.resolved.names_of(*target.ip()).filter(|known| rules.policy.names(known));
        let name = known.find(|known| name.is_none_or(|name| name == *known)).map(String::from);
        (name, rules.credentials.socks_password.clone().unwrap_or_default())
    });
    let target =
        name.map_or(TargetAddr::Ip(target.into()), |name| TargetAddr::Domain(name.into(), target.port()));
    let opened = match &socks.username {
        Some(user) => Socks5Stream::connect_with_password_and_socket(stream, target, user, &password).await,
        None => Socks5Stream::connect_with_socket(stream, target).await,
    };
    Ok(opened.map_err(|error| io::Error::other(format!("the egress proxy: {error}")))?.into_inner())
}
