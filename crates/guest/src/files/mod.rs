//! The file services. As on E2B, they act as root: the caller decides only where paths start and who owns new files.

mod entry;
mod service;
mod transfer;
mod tree;
mod watch;
mod watcher;
mod write;

use axum::Router;

use crate::caller::Callers;
use crate::disk::Disk;

pub(crate) fn routes(callers: Callers, disk: Disk) -> Router {
    service::routes(callers.clone())
        .merge(transfer::routes(callers.clone(), disk))
        .merge(tree::routes(callers.clone()))
        .merge(watch::routes(callers))
}
