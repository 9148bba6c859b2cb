//! A worker from the moment it serves, until it is stopped or replaced.

use std::net::SocketAddr;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use aenv_api::{RecipePlanner, Settings};
use aenv_build::{Builds, Uploads};
use aenv_catalog::{Catalog, History};
use aenv_client::local::write_private;
use aenv_cluster::{Cluster, LEAVE_GRACE};
use aenv_control::peers::ClusterUploads;
use aenv_control::{Components, Control};
use aenv_image::Converter;
use aenv_machine::Machines;
use aenv_sandbox::{Ownership, Sandboxes};
use aenv_template::{Importer, Logins, Templates};
use anyhow::Result;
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
use crate::config::Config;
use crate::home::Home;
use crate::listener::{LIMITS, Serving};

/// How long a stop waits for a store that fails.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(20);
/// How long a stop waits for builds' VMs that are still starting. The next sweep removes any that are left.
const BUILD_VMS_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a stop waits for the requests that this node relays. Some never end, such as a terminal's. The deployments
/// allow a stop ten minutes or more.
const RELAY_TIMEOUT: Duration = Duration::from_secs(5 * 60);
/// The systemd unit does not restart on this status, or two servers with one ID would replace each other for ever.
const REPLACED: u8 = 78;
const POLL_INTERVAL: Duration = Duration::from_secs(1);

pub(super) async fn run(
    home: &Home,
    prepared: Prepared,
    predecessor: Option<Predecessor>,
    mut stop: Stop,
) -> Result<ExitCode> {
    let start_control = prepare_control(home, &prepared, Sandboxes::open)?;
    let Prepared { config, tls, port, ref catalog, ref machines, logins, cluster, info, vmm, .. } = prepared;
    let handover = listen(&home.run("handover"))?;
    let local = listen(&home.run("http"))?;

    // From here on a failure ends the server. Connections wait in the sockets' backlogs until they are accepted below.
    let is_reload = predecessor.is_some();
    if let Some(predecessor) = predecessor {
        supervisor::report_ready()?;
        tokio::task::spawn_blocking(|| predecessor.take_over()).await?;
    }
    let address = port.address;
    let socket = port.into_socket()?;
    let control = Arc::new(start_control());
    let scheme = if tls.is_some() { "https" } else { "http" };
    tracing::info!("serving {scheme}://{address} with {vmm} and {} disks", info.disk_export);
    write_credentials(home, address, control.keys.operator_key());

    let domain = config.domain.clone().unwrap_or_else(|| format!("localhost:{}", address.port()));
    let routes =
        aenv_api::router(control.clone(), Settings { domain, info, request_rate: config.request_rate });
    let serving = Serving::default();
    let serving_local =
        spawn(serving.clone().serve_local(local, aenv_api::for_old_processes(routes.clone())));
    let mut duties = start_duties(&control, &config, is_reload);
    duties.spawn(serving.clone().serve(TcpListener::from_std(socket.try_clone()?)?, tls, routes, LIMITS));
    let heartbeats =
        OptionFuture::from(cluster.clone().map(|cluster| open_node(cluster, &control, logins, &mut duties)))
            .await;
    if !is_reload {
        supervisor::report_ready()?;
    }

    // The predecessor may have put its own rules back since this worker opened the network.
    machines.network().reinstall();
    let greeting = || Greeting {
        listen: config.listen.clone(),
        run: catalog.run().clone(),
        is_draining: machines.is_draining(),
    };
    let mut worker =
        Worker { control, machines, catalog, serving, serving_local, duties, cluster, heartbeats };
    tokio::select! {
        biased;
        () = stop.received() => worker.stop().await.map(|()| ExitCode::SUCCESS),
        successor = wait_for_successor(handover, socket, greeting, || machines.network().reinstall()) => {
            Ok(worker.retire(successor, stop).await)
        }
        // The heartbeats end only if another server has joined the cluster with this node's ID.
        Some(_) = OptionFuture::from(worker.heartbeats.as_mut()) => worker.leave().await.map(|()| REPLACED.into()),
        log_tail = machines.storage().lost() => {
            tracing::error!(
                "the storage daemon died with no successor, and running sandboxes are lost; starting afresh. {log_tail}"
            );
            worker.control.builds.shut_down().await;
            Ok(RESTART.into())
        }
        never = machines.network().guard() => match never {},
        never = machines.egress().keep_secrets_fresh() => match never {},
    }
}

/// Opens the parts that can fail to open, while a predecessor can still carry on. The returned function starts to adopt
/// sandboxes, so it must be called only after the predecessor has been relieved.
pub(super) fn prepare_control<F: FnOnce(aenv_sandbox::Config) -> Sandboxes>(
    home: &Home,
    prepared: &Prepared,
    open_sandboxes: F,
) -> Result<impl FnOnce() -> Control + use<F>> {
    let Prepared { config, key, cipher, volumes, catalog, store, logins, machines, cluster, .. } = prepared;
    let templates =
        Templates::new(catalog.clone(), store.clone(), cluster.as_ref().map(|it| it.id().clone()));
    let converter = Converter::new(store.clone(), &home.run("scratch"));
    let storage = machines.storage().clone();
    let importer = Arc::new(Importer::new(
        converter.clone(),
        logins.clone(),
        templates.clone(),
        storage,
        config.tag_check_interval,
    )?);
    let peers =
        cluster.clone().map(|cluster| Arc::new(ClusterUploads { cluster, catalog: catalog.clone() }) as _);
    let uploads = Uploads::open(&home.uploads(), templates.clone(), peers)?;
    let planner = Box::new(RecipePlanner::new(templates.clone(), importer.clone(), cipher.clone()));
    let builds =
        Builds::open(machines.clone(), store.clone(), catalog.clone(), templates.clone(), uploads, planner);
    let components = Components {
        builds,
        catalog: catalog.clone(),
        history: Arc::new(History::new(catalog.clone())),
        machines: machines.clone(),
        cluster: cluster.clone(),
        logins: logins.clone(),
        operator_key: key.clone(),
        cipher: cipher.clone(),
        volumes: volumes.clone(),
        local_socket: home.run("http"),
        container_size: config.container_size,
        templates,
        importer,
        converter,
    };
    let sandboxes = aenv_sandbox::Config {
        machines: machines.clone(),
        catalog: catalog.clone(),
        history: components.history.clone(),
        templates: components.templates.clone(),
        converter: components.converter.clone(),
        ownership: if cluster.is_some() { Ownership::WhileNeeded } else { Ownership::Permanent },
        unrecorded: home.run("unrecorded-1"),
        record_queue: home.run("record-queue-1"),
        keep_ended: config.keep_ended,
        keep_paused: config.keep_paused,
    };
    Ok(move || Control::new(components, open_sandboxes(sandboxes)))
}

/// Starts the background work that only the worker that serves may do.
pub(super) fn start_duties(control: &Arc<Control>, config: &Config, is_reload: bool) -> JoinSet<()> {
    let mut duties = JoinSet::new();
    duties.spawn(resume_builds(control.builds.clone(), is_reload));
    duties.spawn(control.upkeep.clone().answer_roll_calls());
    duties.spawn(control.upkeep.clone().expire_snapshots());
    duties.spawn(aenv_control::containers::watch(control.clone()));
    duties.spawn(aenv_control::keep_history(control.clone()));
    duties.spawn(aenv_control::webhooks::deliver(control.clone()));
    config.gc_interval.map(|interval| duties.spawn(control.upkeep.clone().collect_every(interval)));
    config.expire_unused.map(|time| duties.spawn(control.upkeep.clone().expire_unused(time)));
    duties
}

/// Tells the cluster that this node takes work. Returns the task that sends its heartbeats.
pub(super) async fn open_node(
    cluster: Arc<Cluster>,
    control: &Control,
    logins: Logins,
    duties: &mut JoinSet<()>,
) -> AbortOnDropHandle<()> {
    let heartbeats = spawn(cluster.clone().keep_beating());
    // If this fails, the next heartbeat tells the other nodes.
    let _ = cluster.open().await;
    let Control { sandboxes, builds, templates, .. } = control;
    duties.spawn(cluster::keep_reconciling(
        cluster,
        sandboxes.clone(),
        builds.clone(),
        templates.clone(),
        logins,
    ));
    heartbeats
}

/// A worker that serves, and the three orderly ways in which it can end.
struct Worker<'a> {
    control: Arc<Control>,
    machines: &'a Machines,
    catalog: &'a Catalog,
    serving: Serving,
    /// Takes the requests that older workers forward.
    serving_local: AbortOnDropHandle<()>,
    duties: JoinSet<()>,
    cluster: Option<Arc<Cluster>>,
    /// Only in a cluster.
    heartbeats: Option<AbortOnDropHandle<()>>,
}

impl Worker<'_> {
    /// Leaves the sandboxes to `successor`, which waits until it is dropped, and then finishes the open requests.
    async fn retire(mut self, successor: impl Sized, mut stop: Stop) -> ExitCode {
        tracing::info!("reloading; sandboxes keep running, and this process finishes its open requests");
        self.duties.shutdown().await;
        self.control.builds.shut_down().await;
        self.control.sandboxes.retire();
        drop(self.heartbeats);
        drop(successor);
        // An older worker may have connected just before the successor took the local socket's name.
        tokio::join!(sleep(POLL_INTERVAL), flush_history(&self.control));
        drop(self.serving_local);
        let finish = async {
            self.serving.until_no_connections().await;
            // An operation that goes on after its client has hung up still holds `control`.
            while Arc::strong_count(&self.control) > 1 {
                sleep(POLL_INTERVAL).await;
            }
            self.control.builds.wait_for_vms().await;
            self.control.sandboxes.finish().await;
            flush_history(&self.control).await;
        };
        tokio::select! {
            () = finish => {}
            () = stop.received() => {}
        }
        ExitCode::SUCCESS
    }

    /// Exits without pausing the sandboxes, because another server now has this node's ID.
    async fn leave(self) -> Result<()> {
        self.stop_builds().await;
        self.control.sandboxes.leave().await;
        self.machines.close().await?;
        tracing::error!(
            "another server has joined with this node's ID: if its home is a copy, delete catalog/id in it"
        );
        Ok(())
    }

    async fn stop(self) -> Result<()> {
        self.stop_builds().await;
        tracing::info!("pausing every sandbox");
        self.machines.set_draining(self.heartbeats.is_some());
        let paused = self.control.sandboxes.shut_down().await;
        flush_history(&self.control).await;
        tracing::info!("finishing uploads");
        tokio::select! {
            flushed = self.machines.store().flush(UPLOAD_TIMEOUT) => {
                // What could not be uploaded stays staged, and is uploaded after the next start.
                let _ = flushed.inspect_err(|error| tracing::warn!("{error}"));
            }
            _ = self.machines.storage().lost() => {}
        }
        if let Some(heartbeats) = &self.heartbeats {
            heartbeats.abort();
            // If this fails, the node's lease lapses instead.
            let _ = self.catalog.leave().await;
        }
        self.catalog.close().await;
        // A sandbox that could not be paused still needs its volumes.
        let closed = if paused.is_ok() { self.machines.close().await } else { paused };
        if let Some(cluster) = &self.cluster {
            self.finish_requests(cluster).await;
        }
        closed
    }

    /// Takes no more requests, and finishes those that other nodes' sandboxes answer through this node.
    async fn finish_requests(&self, cluster: &Cluster) {
        // Requests that waited for this node's sandboxes are forwarded in this time.
        self.serving.close(LEAVE_GRACE).await;
        if cluster.has_open_requests() {
            tracing::info!(
                "waiting up to {} minutes for requests that pass through this node; killing it breaks only those",
                RELAY_TIMEOUT.as_secs() / 60
            );
            let _ = tokio::time::timeout(RELAY_TIMEOUT, cluster.until_no_open_requests()).await;
            // The end of a response may still be on its way to the client.
            self.serving.close(LEAVE_GRACE).await;
        }
    }

    async fn stop_builds(&self) {
        self.control.builds.shut_down().await;
        let _ = tokio::time::timeout(BUILD_VMS_TIMEOUT, self.control.builds.wait_for_vms()).await;
    }
}

/// A few seconds' figures are not worth waiting long for.
async fn flush_history(control: &Control) {
    let _ = tokio::time::timeout(POLL_INTERVAL, control.history.flush()).await;
}

fn spawn(task: impl Future<Output = ()> + Send + 'static) -> AbortOnDropHandle<()> {
    AbortOnDropHandle::new(tokio::spawn(task))
}

fn listen(path: &std::path::Path) -> std::io::Result<UnixListener> {
    let socket = aenv_host::listen(path)?;
    socket.set_nonblocking(true).and_then(|()| UnixListener::from_std(socket))
}

/// Tells commands on this host how to reach the server. A failure, as on a full disk, does not stop the server.
fn write_credentials(home: &Home, address: SocketAddr, key: &str) {
    let host = if address.ip().is_unspecified() { ([127, 0, 0, 1], address.port()).into() } else { address };
    // The key comes first, so that a command that has waited for the URL finds it.
    if let Err(error) =
        home.note_api_key(key).and(write_private(&home.url_file(), &format!("http://{host}\n")))
    {
        tracing::warn!("{error:#}");
    }
}

/// After a reload this keeps looking, because an old worker only records the starts and cancels that it still serves.
async fn resume_builds(builds: Arc<Builds>, is_reload: bool) {
    while builds.reconcile().await.is_err() || is_reload {
        sleep(POLL_INTERVAL).await;
    }
}
