//! The agent's listener, its routes and the host's control requests.

use std::collections::VecDeque;
use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};

use aenv_guest_protocol::AGENT_PORT;
use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::control::{self, Activity, Identity, Mount, Remark, Wake};
use aenv_guest_protocol::link::{GATEWAY, GUEST};
use axum::extract::connect_info::Connected;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, Uri};
use axum::routing::{get, post};
use axum::serve::IncomingStream;
use axum::{Json, Router};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::disk::Disk;
use crate::files::Watchers;
use crate::installed::Installed;
use crate::journal::Journal;
use crate::process::{Link, Processes};
use crate::rpc::{Error, Result, Unary};
use crate::survey::{self, Upper};
use crate::usage::Meter;
use crate::wake::{self, Randomness};
use crate::{Context, activity, export, files, names, process, root, tunnel};

pub(crate) struct Agent {
    identity: watch::Sender<Identity>,
    randomness: Randomness,
    pub(crate) disk: Disk,
    journal: Journal,
    meter: Meter,
    pub(crate) processes: Processes,
    pub(crate) watchers: Watchers,
    /// Once it has a root.
    pub(crate) uppers: OnceLock<Vec<Upper>>,
}

pub(crate) type Shared = State<Arc<Agent>>;

impl Agent {
    pub(crate) fn identity(&self) -> Identity {
        self.identity.borrow().clone()
    }
}

pub(crate) async fn serve() -> io::Result<()> {
    let journal = Journal::default();
    let agent = Agent {
        identity: watch::Sender::default(),
        randomness: Randomness::open()?,
        disk: Disk::default(),
        meter: Meter::new(journal.clone()),
        processes: Processes::start(journal.clone())?,
        watchers: Watchers::default(),
        uppers: OnceLock::new(),
        journal,
    };
    let routes = Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route(control::WAKE_PATH, post(wake))
        .route(control::MOUNT_PATH, post(mount))
        .route(control::FREEZE_PATH, post(freeze))
        .route(control::SYNC_PATH, post(sync))
        .route(control::ACTIVITY_PATH, post(activity))
        .route(
            control::USAGE_PATH,
            post(async |State(agent): Shared, _: Unary<()>| Json(agent.meter.samples())),
        )
        .route(control::JOURNAL_PATH, post(remarks))
        .route(control::EXPORT_PATH, post(export::root))
        .route(control::TUNNEL_PATH, post(tunnel::open))
        .merge(process::routes())
        .merge(files::routes())
        .merge(survey::routes())
        .merge(crate::build::routes())
        .fallback(async |uri: Uri| {
            Error::new(Code::Unimplemented, format!("aenv does not support {}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(aenv_guest_protocol::connect::MAX_MESSAGE))
        .with_state(Arc::new(agent));
    let listener = HostOnly(TcpListener::bind((GUEST.address, AGENT_PORT)).await?);
    axum::serve(listener, routes.into_make_service_with_connect_info::<Link>()).await
}

async fn wake(State(agent): Shared, Unary(request): Unary<Wake>) -> Result<()> {
    wake::set_clock(request.now).context("set the clock")?;
    agent.randomness.reseed(request.entropy).context("reseed")?;
    agent.disk.thaw().await;
    let are_new = agent.identity.borrow().env != request.identity.env;
    if are_new && let Err(error) = wake::publish_variables(&request.identity.env) {
        agent.journal.warn(&format!("running processes will not see this sandbox's variables: {error}"));
    }
    agent.identity.send_replace(request.identity);
    Ok(())
}

async fn mount(State(agent): Shared, Unary(request): Unary<Mount>) -> Result<()> {
    let assembled = root::assemble(&request)?;
    Installed::new(assembled.disk.try_clone()?, agent.identity.subscribe(), agent.journal.clone())
        .attend()?;
    agent.disk.set(assembled.disk).await;
    let _ = agent.uppers.set(assembled.uppers);
    if assembled.is_new
        && let Err(error) = names::install()
    {
        agent.journal.warn(&format!("names will not resolve, because /etc cannot be written: {error}"));
    }
    tokio::spawn(agent.meter.clone().run());
    // As Docker does. If this fails, so will the first command, which is where the user looks.
    let _ = agent.identity().working_dir.map(std::fs::create_dir_all);
    Ok(())
}

async fn freeze(State(agent): Shared, _: Unary<()>) -> Result<()> {
    Ok(agent.disk.freeze().await.context("freeze the disk")?)
}

async fn sync(State(agent): Shared, _: Unary<()>) -> Result<()> {
    Ok(agent.disk.sync().await.context("write out the files")?)
}

async fn activity(State(agent): Shared, _: Unary<()>) -> Result<Json<Activity>> {
    let activity = files::blocking(|| Ok(activity::measure())).await?;
    Ok(Json(Activity { is_working: activity.is_working || agent.processes.is_awaited(), ..activity }))
}

async fn remarks(State(agent): Shared, _: Unary<()>) -> Json<VecDeque<Remark>> {
    agent.meter.report_memory_kills();
    Json(agent.journal.remarks())
}

/// The agent runs commands as anyone and checks no token, so the guest's own processes must not reach it.
struct HostOnly(TcpListener);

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

impl Connected<IncomingStream<'_, HostOnly>> for Link {
    fn connect_info(stream: IncomingStream<'_, HostOnly>) -> Self {
        Self::of(stream.io())
    }
}
