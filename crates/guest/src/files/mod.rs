//! The file services. As on E2B, they act as root: the caller decides only where paths start and who owns new files.

mod entry;
mod service;
mod transfer;
mod watch;
mod watcher;
mod write;

use axum::Router;

use crate::agent::Agent;

pub(crate) fn routes(agent: Agent) -> Router<Agent> {
    service::routes().merge(transfer::routes()).merge(watch::routes(agent))
}
