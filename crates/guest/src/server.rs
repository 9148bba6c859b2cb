//! Assembles the agent's services and serves them.

use std::io;
use std::sync::Arc;

use aenv_guest_protocol::connect::{Code, MAX_MESSAGE};
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::{StatusCode, Uri};
use axum::middleware::map_request_with_state;
use axum::routing::get;
use tokio::net::TcpListener;

use crate::agent::Agent;
use crate::listener::Listener;
use crate::process::{self, Processes, Reaper, Socket};
use crate::rpc::Error;
use crate::{build, container, control, files, inspect};

pub(crate) async fn serve(listener: std::net::TcpListener) -> io::Result<()> {
    let reaper = Reaper::start()?;
    let agent = Agent::new(reaper.clone());
    let processes = Arc::new(Processes::new(agent.clone(), reaper));
    let for_clients = process::routes(processes.clone()).merge(files::routes(agent.clone()));
    let routes = control::routes(agent.clone(), processes)?
        .merge(container::routes())
        .merge(for_clients.layer(map_request_with_state(agent.clone(), when_up)))
        .merge(inspect::routes())
        .merge(build::routes(agent.clone()))
        .route("/health", get(StatusCode::NO_CONTENT))
        .fallback(async |uri: Uri| {
            Error::new(Code::Unimplemented, format!("aenv does not support {}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_MESSAGE))
        .with_state(agent);
    let listener = Listener(TcpListener::from_std(listener)?);
    axum::serve(listener, routes.into_make_service_with_connect_info::<Socket>()).await
}

/// A sandbox that has started from its disk alone may still be starting its services.
async fn when_up(State(agent): State<Agent>, request: Request) -> Request {
    agent.containers.until_up().await;
    request
}
