//! Assembles the agent's services and serves them.

use std::io;
use std::sync::Arc;

use aenv_guest_protocol::AGENT_PORT;
use aenv_guest_protocol::connect::{Code, MAX_MESSAGE};
use aenv_guest_protocol::link::GUEST;
use axum::extract::DefaultBodyLimit;
use axum::http::{StatusCode, Uri};
use axum::routing::get;
use tokio::net::TcpListener;
use tokio::sync::watch;

use crate::caller::Callers;
use crate::disk::Disk;
use crate::journal::Journal;
use crate::listener::HostOnly;
use crate::process::{self, Processes, Socket};
use crate::rpc::Error;
use crate::{build, control, files, inspect};

pub(crate) async fn serve() -> io::Result<()> {
    let identity = watch::Sender::default();
    let callers = Callers(identity.subscribe());
    let disk = Disk::default();
    let journal = Journal::default();
    let processes = Arc::new(Processes::start(identity.subscribe(), disk.clone(), journal.clone())?);
    let routes = control::routes(identity, disk.clone(), journal, processes.clone())?
        .merge(process::routes(processes, callers.clone()))
        .merge(files::routes(callers, disk.clone()))
        .merge(inspect::routes(disk.clone()))
        .merge(build::routes(disk))
        .route("/health", get(StatusCode::NO_CONTENT))
        .fallback(async |uri: Uri| {
            Error::new(Code::Unimplemented, format!("aenv does not support {}", uri.path()))
        })
        .layer(DefaultBodyLimit::max(MAX_MESSAGE));
    let listener = HostOnly(TcpListener::bind((GUEST.address, AGENT_PORT)).await?);
    axum::serve(listener, routes.into_make_service_with_connect_info::<Socket>()).await
}
