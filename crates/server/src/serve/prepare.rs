//! The part of a worker's start that may fail or take long. On a reload the old worker serves meanwhile, so nothing
//! here may disturb it.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::Info;
use aenv_catalog::Catalog;
use aenv_cluster::Cluster;
use aenv_control::{CatalogVault, Cipher};
use aenv_machine::Machines;
use aenv_storaged::StorageClient;
use aenv_store::{Chunks, Store};
use aenv_template::Logins;
use aenv_types::Shape;
use aenv_volume::Volumes;
use anyhow::{Context, Result};
use tokio_rustls::TlsAcceptor;
use tokio_util::task::AbortOnDropHandle;

use super::handover::Greeting;
use super::parts::{open_catalog, open_cipher, open_machines, open_store};
use crate::cluster::Door;
use crate::config::{Config, ServeFlags};
use crate::home::Home;
use crate::host::{Assets, choose_vmm, hardware};
use crate::{cluster, log, tls};

/// Repairing GC roots may have to read the store, and a start does not wait for a store that is unreachable.
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(5);
/// Volumes have a cache of their own, which is this many times smaller than that of layers.
const VOLUME_CACHE_SHARE: u64 = 4;

pub(super) struct Prepared {
    pub(super) config: Config,
    pub(super) key: String,
    pub(super) cipher: Cipher,
    pub(super) volumes: Volumes,
    pub(super) tls: Option<TlsAcceptor>,
    pub(super) port: Port,
    pub(super) catalog: Catalog,
    pub(super) store: Store,
    pub(super) logins: Logins,
    pub(super) machines: Arc<Machines>,
    pub(super) cluster: Option<Arc<Cluster>>,
    pub(super) info: Info,
    /// The VMM's name and version, for the log.
    pub(super) vmm: String,
}

impl Prepared {
    pub(super) async fn open(
        home: &Home,
        flags: ServeFlags,
        inheritance: Option<(Greeting, TcpListener)>,
    ) -> Result<Self> {
        let mut config = Config::load(home, flags)?;
        log::start(config.log_format);
        let key = home.api_key()?;
        let (tls, certificate) = config.tls.as_ref().map(|tls| tls::acceptor(tls, home)).transpose()?.unzip();
        let predecessor = inheritance.as_ref().map(|(greeting, _)| greeting.clone());
        let port = Port::open(&config.listen, inheritance).with_context(|| {
            format!("cannot listen on {}: choose another --listen HOST:PORT", config.listen)
        })?;
        let door = Door { listening_on: port.address, certificate, key: &key };

        let mut catalog = open_catalog(home, &config).await?;
        if let Some(predecessor) = &predecessor {
            catalog = catalog.continuing(predecessor.run.clone());
        }
        // Booting a kernel may take longer than a lease, so the last server's lease is renewed meanwhile.
        let has_vms = StorageClient::live_in(&home.run("volumes")).await?;
        let _holding = (config.membership.is_some() && has_vms && predecessor.is_none())
            .then(|| AbortOnDropHandle::new(tokio::spawn(aenv_cluster::hold_place(catalog.clone()))));
        let store = open_store(home, &mut config.storage).await?;
        if let Some(membership) = &config.membership {
            cluster::check(membership, &door, &catalog, &store, home).await?;
        }
        // A predecessor finishes its own changes, and still uses its files.
        if predecessor.is_none() {
            recover(home, &config, &catalog, &store).await?;
        }

        let vmm = choose_vmm(&Assets::of(home), config.vmm).await?.announce();
        let logins = Logins::new(catalog.clone(), config.storage.registries.clone());
        let cipher = open_cipher(home, &key, &catalog).await?;
        let vault = CatalogVault { catalog: catalog.clone(), cipher: cipher.clone() };
        let chunks =
            Chunks::new(store.clone(), (home.volume_cache(), config.storage.cache_size / VOLUME_CACHE_SHARE));
        let volumes = Volumes::new(catalog.clone(), chunks);
        let machines =
            open_machines(home, &config, &store, logins.clone(), vault, volumes.clone(), vmm.clone());
        let machines = Arc::new(machines.await?);
        machines.set_draining(predecessor.as_ref().is_some_and(|it| it.is_draining));
        let joining = async {
            machines.base_snapshots().prepare(Shape::default()).await?;
            let disk_export = machines.storage().status().await?.export.to_string();
            let cluster = match &config.membership {
                Some(membership) => Some(cluster::join(membership, &door, &catalog, &machines).await?),
                None => None,
            };
            anyhow::Ok((disk_export, cluster))
        };
        let (disk_export, cluster) = match joining.await {
            Ok(joined) => joined,
            Err(error) if has_vms => return Err(error),
            Err(error) => return machines.close().await.and(Err(error)),
        };
        let info = Info {
            version: env!("CARGO_PKG_VERSION").into(),
            vmm: vmm.name().into(),
            emulated: vmm.is_emulated(),
            disk_export,
            hardware: hardware(),
        };
        let vmm = vmm.state_format().to_string();
        Ok(Self {
            config,
            key,
            cipher,
            volumes,
            tls,
            port,
            catalog,
            store,
            logins,
            machines,
            cluster,
            info,
            vmm,
        })
    }
}

/// Clears up after the last server, which may have crashed.
async fn recover(home: &Home, config: &Config, catalog: &Catalog, store: &Store) -> Result<()> {
    let repairing = async {
        if config.membership.is_some() {
            catalog.end_orphaned_roots(store).await?;
        }
        catalog.recover(store).await
    };
    let recovered = tokio::time::timeout(RECOVERY_TIMEOUT, repairing).await;
    if let Err(error) = recovered.context("the store does not answer").and_then(|outcome| Ok(outcome?)) {
        tracing::warn!("what the last server left half done waits for the next start: {error}");
    }
    catalog.forget_reservations().await?;
    let scratch = home.run("scratch");
    let _ = std::fs::remove_dir_all(&scratch);
    Ok(std::fs::create_dir_all(&scratch)?)
}

pub(super) struct Port {
    pub(super) address: SocketAddr,
    /// `None` while the predecessor holds the same port number on another address.
    socket: Option<TcpListener>,
}

impl Port {
    fn open(listen: &str, inheritance: Option<(Greeting, TcpListener)>) -> std::io::Result<Self> {
        let taken = inheritance.as_ref().map(|(_, socket)| socket.local_addr()).transpose()?;
        let socket = match inheritance {
            Some((greeting, socket)) if greeting.listen == listen => Ok(socket),
            _ => bind(listen),
        };
        match (socket, taken) {
            (Ok(socket), _) => Ok(Self { address: socket.local_addr()?, socket: Some(socket) }),
            (Err(error), Some(taken)) if error.kind() == ErrorKind::AddrInUse => {
                let address = listen.to_socket_addrs()?.find(|address| address.port() == taken.port());
                Ok(Self { address: address.ok_or(error)?, socket: None })
            }
            (Err(error), _) => Err(error),
        }
    }

    /// Returns the socket, binding it if need be. Any predecessor must have stopped listening.
    pub(super) fn into_socket(self) -> Result<TcpListener> {
        let socket = self.socket.map_or_else(|| bind(self.address), Ok);
        socket.with_context(|| format!("cannot listen on {}", self.address))
    }
}

fn bind(address: impl ToSocketAddrs) -> std::io::Result<TcpListener> {
    /// Connections wait here while one worker hands over to the next. The kernel lowers it to its own limit.
    const BACKLOG: i32 = 65_535;
    let socket = TcpListener::bind(address)?;
    rustix::net::listen(&socket, BACKLOG)?;
    socket.set_nonblocking(true).map(|()| socket)
}
