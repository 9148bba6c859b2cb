//! A worker from the moment it serves, until it is stopped or replaced.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{Api, Idempotency, KnownKeys, Rates, RecipePlanner, Requests, Routing, Timings};
use aenv_build::{Builds, Uploads};
use aenv_client::local::write_private;
use aenv_cluster::PARTING;
use aenv_image::Converter;
use aenv_sandbox::Sandboxes;
use aenv_template::{Importer, Templates, Upkeep};
use anyhow::Result;
use futures_util::FutureExt;
use futures_util::future::OptionFuture;
use tokio::net::{TcpListener, UnixListener};
use tokio::task::JoinSet;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::handover::{Greeting, Predecessor, wait_for_successor};
use super::prepare::Prepared;
use super::signals::Stop;
use super::supervisor::{self, RESTART};
use crate::cluster;
use crate::home::Home;
use crate::listener::{LIMITS, Serving};

/// How long a stop waits for a store that fails.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a stop waits for builds' VMs that are still starting. The next sweep removes any that are left.
const BUILD_VMS_TIMEOUT: Duration = Duration::from_secs(30);
/// The systemd unit does not restart on it, or two servers with one ID would replace each other for ever.
const REPLACED: u8 = 78;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn run(
    home: &Home,
    prepared: Prepared,
    predecessor: Option<Predecessor>,
    mut stop: Stop,
) -> Result<ExitCode> {
    let Prepared { config, key, tls, port, catalog, store, logins, node, cluster, info, vmm } = prepared;
    let address = port.address;
    let templates = Templates::new(catalog.clone(), store.clone());
    let converter = Converter::new(store.clone(), &home.run("scratch"));
    let upkeep = Upkeep::new(templates.clone(), converter.clone(), logins.clone());
    let (registries, volumes) = (config.storage.registries, node.volumes().clone());
    let importer = Arc::new(Importer::new(converter, registries, logins, templates.clone(), volumes)?);
    let peers = cluster.clone().map(|cluster| (cluster, catalog.clone()));
    let uploads = Uploads::open(&home.uploads(), templates.clone(), peers)?;
    let planner = Box::new(RecipePlanner::new(templates.clone(), importer.clone(), &key));
    let cache_scope =
        if cluster.is_some() { aenv_build::CacheScope::Cluster } else { aenv_build::CacheScope::Node };
    let builds = Builds::open(
        node.clone(),
        store.clone(),
        catalog.clone(),
        templates.clone(),
        uploads,
        planner,
        cache_scope,
    );
    let local_socket = home.run("http");
    let (handover, local) = (listen(&home.run("handover"))?, listen(&local_socket)?);

    // From here on a failure ends the server. Connections wait in the sockets' backlogs until they are accepted below.
    let is_reload = predecessor.is_some();
    if let Some(predecessor) = predecessor {
        supervisor::report_ready()?;
        tokio::task::spawn_blocking(|| predecessor.relieve()).await?;
    }
    let socket = port.into_socket()?;
    let sandboxes = Sandboxes::open(node.clone(), catalog.clone(), templates.clone(), config.keep_ended);
    let scheme = if tls.is_some() { "https" } else { "http" };
    tracing::info!("serving {scheme}://{address} with {vmm} and {} disks", info.disk_export);
    let api = Arc::new(Api {
        catalog: catalog.clone(),
        sandboxes: sandboxes.clone(),
        templates: templates.clone(),
        builds: builds.clone(),
        importer,
        upkeep: upkeep.clone(),
        node: node.clone(),
        routing: cluster
            .clone()
            .map(|cluster| Routing::new(cluster, node.clone(), sandboxes.clone(), store.clone())),
        store,
        timings: Timings::default(),
        requests: Requests::default(),
        rates: Rates::new(config.request_rate),
        known_keys: KnownKeys::default(),
        lookups: Default::default(),
        signers: Default::default(),
        key,
        idempotency: Idempotency::default(),
        domain: config.domain.unwrap_or_else(|| format!("localhost:{}", address.port())),
        info,
        local_socket,
    });
    write_url(home, address);

    // What only the worker that serves may do.
    let mut duties = JoinSet::new();
    let serving = Serving::default();
    let routes = aenv_api::router(api.clone());
    let serving_local = serving.clone().serve_local(local, aenv_api::for_old_processes(routes.clone()));
    let serving_local = AbortOnDropHandle::new(tokio::spawn(serving_local));
    duties.spawn(serving.clone().serve(TcpListener::from_std(socket.try_clone()?)?, tls, routes, LIMITS));
    duties.spawn(resume_builds(builds.clone(), is_reload));
    duties.spawn(upkeep.clone().answer_roll_calls());
    config.gc_interval.map(|interval| duties.spawn(upkeep.clone().collect_every(interval)));
    config.expire_unused.map(|time| duties.spawn(upkeep.expire_unused(time)));
    let mut heart =
        cluster.clone().map(|cluster| AbortOnDropHandle::new(tokio::spawn(cluster.keep_beating())));
    if let Some(cluster) = cluster {
        // If this fails, the next heartbeat tells it.
        let _ = cluster.open().await;
        duties.spawn(cluster::keep_reconciling(cluster, sandboxes.clone(), builds.clone(), templates));
    }
    if !is_reload {
        supervisor::report_ready()?;
    }

    // The predecessor may have put its own rules back since this worker opened the network.
    node.network().reinstall();
    let greeting = || Greeting {
        listen: config.listen.clone(),
        run: catalog.run().clone(),
        is_draining: node.is_draining(),
    };
    let event = tokio::select! {
        biased;
        () = stop.received() => Event::Stop,
        successor = wait_for_successor(handover, socket, greeting, || node.network().reinstall()) => Event::Reload(successor),
        Some(_) = OptionFuture::from(heart.as_mut()) => Event::Replaced,
        last_words = node.volumes().lost() => Event::VolumesLost { last_words },
        never = node.network().guard() => match never {},
    };
    match event {
        Event::Reload(successor) => {
            tracing::info!("reloading; sandboxes keep running, and this process finishes its open requests");
            duties.shutdown().await;
            builds.shut_down().await;
            sandboxes.retire();
            drop((heart, successor));
            // An older worker may have connected just before the successor took the local socket's name.
            sleep(POLL_INTERVAL).await;
            drop(serving_local);
            tokio::select! {
                () = finish_requests(api, &serving).then(|()| builds.wait_for_vms()).then(|()| sandboxes.finish()) => {}
                () = stop.received() => {}
            }
            Ok(ExitCode::SUCCESS)
        }
        Event::VolumesLost { last_words } => {
            tracing::error!(
                "the volume server died with no successor, and running sandboxes are lost; starting afresh. {last_words}"
            );
            builds.shut_down().await;
            Ok(RESTART.into())
        }
        Event::Replaced => {
            stop_builds(&builds).await;
            sandboxes.leave().await;
            node.close().await?;
            tracing::error!(
                "another server has joined with this node's ID: if its home is a copy, delete catalog/id in it"
            );
            Ok(REPLACED.into())
        }
        Event::Stop => {
            stop_builds(&builds).await;
            let stopped = shut_down(&api, heart).await;
            if api.routing.is_some() {
                // The calls that waited for its sandboxes have been passed on, and their replies come through here.
                serving.close(PARTING).await;
            }
            stopped.map(|()| ExitCode::SUCCESS)
        }
    }
}

enum Event<Successor> {
    Stop,
    Reload(Successor),
    /// Another server has joined the cluster with this node's ID.
    Replaced,
    VolumesLost {
        last_words: String,
    },
}

fn listen(path: &std::path::Path) -> std::io::Result<UnixListener> {
    let socket = aenv_host::listen(path)?;
    socket.set_nonblocking(true).and_then(|()| UnixListener::from_std(socket))
}

/// For commands on this host. A server without it is better than none, as on a full disk.
fn write_url(home: &Home, address: SocketAddr) {
    let host = if address.ip().is_unspecified() { ([127, 0, 0, 1], address.port()).into() } else { address };
    if let Err(error) = write_private(&home.url_file(), &format!("http://{host}\n")) {
        tracing::warn!("{error:#}");
    }
}

/// After a reload it keeps looking, because an old worker only records the starts and cancels that it is still serving.
async fn resume_builds(builds: Arc<Builds>, is_reload: bool) {
    while builds.reconcile().await.is_err() || is_reload {
        sleep(POLL_INTERVAL).await;
    }
}

async fn stop_builds(builds: &Builds) {
    builds.shut_down().await;
    let _ = tokio::time::timeout(BUILD_VMS_TIMEOUT, builds.wait_for_vms()).await;
}

async fn finish_requests(api: Arc<Api>, serving: &Serving) {
    serving.until_no_connections().await;
    // Work that goes on after its client has hung up still holds the API.
    while Arc::strong_count(&api) > 1 {
        sleep(POLL_INTERVAL).await;
    }
}

async fn shut_down(api: &Api, heart: Option<AbortOnDropHandle<()>>) -> Result<()> {
    let Api { sandboxes, node, store, catalog, .. } = api;
    tracing::info!("pausing every sandbox");
    node.set_draining(heart.is_some());
    let parked = sandboxes.shut_down().await;
    tracing::info!("finishing uploads");
    tokio::select! {
        flushed = store.flush(UPLOAD_TIMEOUT) => {
            // It stays staged, and goes up after the next start.
            let _ = flushed.inspect_err(|error| tracing::warn!("{error}"));
        }
        _ = node.volumes().lost() => {}
    }
    if let Some(heart) = heart {
        heart.abort();
        // Otherwise its lease lapses.
        let _ = catalog.leave().await;
    }
    catalog.close().await;
    // A sandbox that could not be paused still needs its volumes.
    parked?;
    node.close().await
}
