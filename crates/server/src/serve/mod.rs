//! `aenv serve`: puts the parts together, and takes them apart again.

mod parts;
mod signals;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{Api, Idempotency, KnownKeys, Rates, Requests, Routing, Timings};
use aenv_build::{Builds, Uploads};
use aenv_catalog::Catalog;
use aenv_client::local::{variable, write_private};
use aenv_cluster::PARTING;
use aenv_image::Converter;
use aenv_messages::Info;
use aenv_sandbox::{Node, Sandboxes};
use aenv_store::{Shape, Store};
use aenv_template::{Importer, Logins, Templates, Upkeep};
use aenv_volume::Volumes;
use anyhow::{Context, Result, bail, ensure};
use futures_util::future::OptionFuture;
use rustix::process::{Resource, Rlimit};
use tokio::net::TcpListener;
use tokio::task::{AbortHandle, JoinHandle};

pub(crate) use self::parts::volume_server;
use self::parts::{open_catalog, open_node, open_store};
pub(crate) use self::signals::Signals;
use self::signals::Wish;
use crate::cluster::Door;
use crate::config::{Config, ServeFlags, Tls};
use crate::home::Home;
use crate::host::{Assets, choose_vmm, hardware};
use crate::{cluster, listener, log, tls};

/// How long a stop waits for a store that fails.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(20);
/// The systemd unit does not restart on it, or two servers with one ID would replace each other for ever.
const REPLACED: u8 = 78;

/// Fails if the settings would keep a server from starting.
pub(crate) fn check(home: &Home, flags: ServeFlags) -> Result<()> {
    match Config::load(home, flags)?.tls {
        Some(given @ Tls::Given { .. }) => tls::acceptor(&given, home).map(drop),
        _ => Ok(()),
    }
}

pub(crate) async fn serve(home: Home, flags: ServeFlags, mut signals: Signals) -> Result<ExitCode> {
    let mut config = Config::load(&home, flags)?;
    log::start(config.log_format);
    ensure!(rustix::process::geteuid().is_root(), "the server makes namespaces and mounts: run it as root");
    // Read now: once an upgrade has replaced the file, this names a deleted one.
    let program = std::env::current_exe()?;
    let _claim = home.claim()?;
    let key = home.api_key()?;
    let (tls, certificate) = config.tls.as_ref().map(|tls| tls::acceptor(tls, &home)).transpose()?.unzip();
    let listener = TcpListener::bind(&config.listen).await;
    let listener = listener
        .with_context(|| format!("cannot listen on {}: choose another --listen HOST:PORT", config.listen))?;
    let address = listener.local_addr()?;
    raise_file_limit()?;
    // Every VMM inherits this. Its own memory would be rounded up to whole huge pages; its guest's is a file's.
    rustix::thread::disable_transparent_huge_pages(true)?;

    let (catalog, door) =
        (open_catalog(&home, &config).await?, Door { listening_on: address, certificate, key: &key });
    // The store may be down for longer than a lease.
    let holding = (catalog.is_shared() && Volumes::live_in(&home.run("volumes")).await?)
        .then(|| tokio::spawn(aenv_cluster::hold_place(catalog.clone())));
    let store = open_store(&home, &mut config.storage).await?;
    if let Some(membership) = &config.membership {
        cluster::check(membership, &door, &catalog, &store).await?;
    }
    if let Err(error) = catalog.recover(&store).await {
        tracing::warn!("what the last server left half done waits for the next start: {error}");
    }
    let vmm = choose_vmm(&Assets::of(&home), config.vmm).await?.announce();
    let logins = Logins::new(catalog.clone(), config.storage.registries.clone());
    let node = Arc::new(open_node(&home, &config, &store, logins.clone(), vmm.clone(), &program).await?);
    tokio::spawn(node.clone().keep_blanks());
    let cluster = match &config.membership {
        Some(membership) => Some(cluster::join(membership, &door, &catalog, &node).await?),
        None => None,
    };
    holding.inspect(JoinHandle::abort);
    let heart = cluster.clone().map(|cluster| tokio::spawn(cluster.keep_beating()));
    let heartbeat = heart.as_ref().map(JoinHandle::abort_handle);
    let templates = Templates::new(catalog.clone(), store.clone());
    let uploads = Uploads::open(&home.uploads(), cluster.clone().map(|cluster| (cluster, catalog.clone())))?;
    let builds =
        Builds::open(node.clone(), store.clone(), catalog.clone(), templates.clone(), uploads).await?;
    let sandboxes =
        Sandboxes::open(node.clone(), catalog.clone(), templates.clone(), config.keep_ended).await?;

    let serving = listener::Serving::default();
    let ending = async {
        node.prepare(Shape::default()).await?;
        let disk_export = node.volumes().status().await?.export.to_string();
        let host =
            if address.ip().is_unspecified() { ([127, 0, 0, 1], address.port()).into() } else { address };
        write_private(&home.url_file(), &format!("http://{host}\n"))?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        tracing::info!("serving {scheme}://{address} with {} and {disk_export} disks", vmm.state_format());
        let converter = Converter::new(store.clone(), &home.run("scratch"));
        let upkeep = Upkeep::new(templates.clone(), converter.clone(), logins.clone());
        tokio::spawn(upkeep.clone().answer_roll_calls());
        config.gc_interval.map(|interval| tokio::spawn(upkeep.clone().collect_every(interval)));
        config.expire_unused.map(|time| tokio::spawn(upkeep.clone().expire_unused(time)));
        let routes = aenv_api::router(Api {
            catalog: catalog.clone(),
            sandboxes: sandboxes.clone(),
            templates: templates.clone(),
            builds: builds.clone(),
            importer: Importer::new(converter, config.storage.registries, logins, node.volumes().clone())?
                .into(),
            upkeep,
            node: node.clone(),
            routing: cluster
                .clone()
                .map(|cluster| Routing::new(cluster, node.clone(), sandboxes.clone(), store.clone())),
            store: store.clone(),
            timings: Timings::default(),
            requests: Requests::default(),
            rates: Rates::new(config.request_rate),
            known_keys: KnownKeys::default(),
            key,
            idempotency: Idempotency::default(),
            domain: config.domain.unwrap_or_else(|| format!("localhost:{}", address.port())),
            info: Info {
                version: env!("CARGO_PKG_VERSION").into(),
                vmm: vmm.name().into(),
                emulated: vmm.is_emulated(),
                disk_export,
                hardware: hardware(),
            },
        });
        tokio::spawn(serving.clone().serve(listener, tls, routes, listener::LIMITS));
        if let Some(cluster) = &cluster {
            // If this fails, the next heartbeat tells it.
            let _ = cluster.open().await;
            tokio::spawn(cluster::keep_reconciling(
                cluster.clone(),
                sandboxes.clone(),
                builds.clone(),
                templates,
            ));
        }
        if let Err(error) = tell_systemd("READY=1") {
            tracing::warn!("cannot tell systemd that the server is ready: {error}");
        }
        tokio::select! {
            Some(_) = OptionFuture::from(heart) => Ok(Ending::Replaced),
            wish = signals.next(&program) => Ok(Ending::Asked(wish)),
            never = node.network().guard() => match never {},
            last_words = node.volumes().lost() => anyhow::Ok(Ending::VolumesLost { last_words }),
        }
    };
    let ending = ending.await;
    // Without their volumes the builds' VMs cannot end by themselves. The next start removes them.
    if !matches!(ending, Ok(Ending::VolumesLost { .. })) {
        builds.shut_down().await;
    }
    match ending {
        Ok(Ending::Asked(Wish::Reload)) => {
            tracing::info!("reloading; sandboxes keep running");
            sandboxes.leave().await;
            Err(signals.reexecute(&program))
        }
        Ok(Ending::VolumesLost { last_words }) => {
            tracing::error!(
                "the volume server died with no successor, and running sandboxes are lost; starting afresh. {last_words}"
            );
            Err(signals.reexecute(&program))
        }
        Ok(Ending::Replaced) => {
            sandboxes.leave().await;
            node.close().await?;
            tracing::error!(
                "another server has joined with this node's ID: if its home is a copy, delete catalog/id in it"
            );
            Ok(REPLACED.into())
        }
        Ok(Ending::Asked(Wish::Stop)) => {
            let stopped = stop(&sandboxes, &node, &store, &catalog, heartbeat).await;
            if cluster.is_some() {
                // The calls that waited for its sandboxes have been passed on, and their replies come through here.
                serving.close(PARTING).await;
            }
            stopped.map(|()| ExitCode::SUCCESS)
        }
        Err(error) => {
            let _ = stop(&sandboxes, &node, &store, &catalog, heartbeat).await;
            bail!(error)
        }
    }
}

enum Ending {
    Asked(Wish),
    Replaced,
    VolumesLost { last_words: String },
}

async fn stop(
    sandboxes: &Sandboxes,
    node: &Node,
    store: &Store,
    catalog: &Catalog,
    heartbeat: Option<AbortHandle>,
) -> Result<()> {
    tracing::info!("pausing every sandbox");
    node.set_draining(heartbeat.is_some());
    let parked = sandboxes.shut_down().await;
    tracing::info!("finishing uploads");
    tokio::select! {
        flushed = store.flush(UPLOAD_PATIENCE) => {
            // It stays staged, and goes up after the next start.
            let _ = flushed.inspect_err(|error| tracing::warn!("{error}"));
        }
        _ = node.volumes().lost() => {}
    }
    if let Some(heartbeat) = heartbeat {
        heartbeat.abort();
        // Otherwise its lease lapses.
        let _ = catalog.leave().await;
    }
    catalog.close().await;
    // A sandbox that could not be paused still needs its volumes.
    parked?;
    node.close().await
}

/// Unless it has not asked.
fn tell_systemd(state: &str) -> std::io::Result<()> {
    let Some(socket) = variable("NOTIFY_SOCKET") else { return Ok(()) };
    let address = socket
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&socket), SocketAddr::from_abstract_name)?;
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address).map(drop)
}

/// Every VM takes several descriptors here, and one for each of its layers in the volume server.
fn raise_file_limit() -> Result<()> {
    let maximum = rustix::process::getrlimit(Resource::Nofile).maximum;
    Ok(rustix::process::setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
}
