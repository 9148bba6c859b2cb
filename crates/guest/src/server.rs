//! The agent's listener, its routes and the host's control requests.

use std::io;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use aenv_protocol::AGENT_PORT;
use aenv_protocol::connect::Code;
use aenv_protocol::control::{Identity, MOUNT_PATH, Mount, WAKE_PATH, Wake};
use aenv_protocol::link::{GATEWAY, GUEST};
use axum::Router;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::{StatusCode, Uri};
use axum::routing::{get, post};
use tokio::net::{TcpListener, TcpStream};

use crate::process::Processes;
use crate::rpc::{Error, Result, Unary};
use crate::wake::{self, Randomness};
use crate::{Context, files, lock, process, root};

pub(crate) struct Agent {
    identity: Mutex<Identity>,
    randomness: Randomness,
    pub(crate) processes: Processes,
}

impl Agent {
    pub(crate) fn identity(&self) -> Identity {
        lock(&self.identity).clone()
    }
}

pub(crate) async fn serve() -> io::Result<()> {
    let agent =
        Agent { identity: Mutex::default(), randomness: Randomness::open()?, processes: Processes::start()? };
    let routes = Router::new()
        .route("/health", get(StatusCode::NO_CONTENT))
        .route(WAKE_PATH, post(wake))
        .route(MOUNT_PATH, post(mount))
        .merge(process::routes())
        .merge(files::routes())
        .fallback(async |uri: Uri| {
            Error::new(Code::Unimplemented, format!("aenv does not support {}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(aenv_protocol::connect::LARGEST_MESSAGE))
        .with_state(Arc::new(agent));
    axum::serve(HostOnly(TcpListener::bind((GUEST.address, AGENT_PORT)).await?), routes).await
}

async fn wake(State(agent): State<Arc<Agent>>, Unary(request): Unary<Wake>) -> Result<()> {
    wake::set_clock(request.now).context("set the clock")?;
    agent.randomness.reseed(request.entropy).context("reseed")?;
    *lock(&agent.identity) = request.identity;
    Ok(())
}

async fn mount(State(agent): State<Arc<Agent>>, Unary(request): Unary<Mount>) -> Result<()> {
    root::assemble(&request)?;
    // As Docker does. If this fails, so will the first command, which is where the user looks.
    let _ = agent.identity().working_dir.map(std::fs::create_dir_all);
    Ok(())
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
