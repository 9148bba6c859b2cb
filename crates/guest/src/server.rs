//! Assembles the agent's services and serves them.

use std::io;
use std::sync::Arc;

use aenv_guest_protocol::connect::{Code, MAX_MESSAGE};
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use tokio::net::TcpListener;

use crate::agent::Agent;
use crate::container::{self, Container};
use crate::listener::Listener;
use crate::process::{self, Processes, Reaper, Socket};
use crate::rpc::Error;
use crate::{build, control, files, inspect};

pub(crate) async fn serve(listener: std::net::TcpListener) -> io::Result<()> {
    let agent = Agent::default();
    let reaper = Reaper::start()?;
    let processes = Arc::new(Processes::new(agent.clone(), reaper.clone()));
    let container = Arc::new(Container::new(agent.disk.clone(), reaper));
    let routes = control::routes(agent.clone(), processes.clone(), container.clone())?
        .merge(container::routes(agent.clone(), container))
        .merge(process::routes(processes))
        .merge(files::routes(agent.clone()))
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
