//! Files. As on E2B, the agent acts as root: the caller decides only where paths start and who owns what is made.

mod entry;
mod service;
mod transfer;
mod tree;
mod watch;
mod watcher;
mod write;

use std::io;
use std::path::Path;
use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};
use rustix::buffer::{SpareCapacity, spare_capacity};

pub(crate) use self::transfer::consume;
pub(crate) use self::watch::Watchers;
use crate::Context;
use crate::rpc::Result;
use crate::server::Agent;

pub(crate) fn routes() -> Router<Arc<Agent>> {
    Router::new()
        .route("/files", get(transfer::download).post(transfer::upload))
        .route("/filesystem.Filesystem/Stat", post(service::stat))
        .route("/filesystem.Filesystem/ListDir", post(service::list))
        .route("/filesystem.Filesystem/MakeDir", post(service::make_directory))
        .route("/filesystem.Filesystem/Move", post(service::rename))
        .route("/filesystem.Filesystem/Remove", post(service::remove))
        .route("/filesystem.Filesystem/WatchDir", post(watch::stream))
        .route("/filesystem.Filesystem/CreateWatcher", post(watch::create))
        .route("/filesystem.Filesystem/GetWatcherEvents", post(watch::events))
        .route("/filesystem.Filesystem/RemoveWatcher", post(watch::remove))
        .route(aenv_guest_protocol::archive::PATH, get(tree::download).put(tree::upload))
}

/// The file's extended attributes whose names are `wanted`.
pub(crate) fn xattrs(path: &Path, wanted: impl Fn(&[u8]) -> bool) -> Vec<(Vec<u8>, Vec<u8>)> {
    /// No list of names and no value is longer than 64 KiB.
    fn fetch(call: impl Fn(SpareCapacity<'_, u8>) -> rustix::io::Result<usize>) -> Option<Vec<u8>> {
        let mut bytes = Vec::with_capacity(64 << 10);
        call(spare_capacity(&mut bytes)).ok().map(|_| bytes)
    }
    let names = fetch(|buffer| rustix::fs::listxattr(path, buffer)).unwrap_or_default();
    let value =
        |name: &[u8]| Some((name.to_vec(), fetch(|buffer| rustix::fs::getxattr(path, name, buffer))?));
    names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && wanted(name)).filter_map(value).collect()
}

/// All but those by which an overlay does its work.
pub(crate) fn own_xattrs(path: &Path) -> Vec<(Vec<u8>, Vec<u8>)> {
    xattrs(path, |name| !name.starts_with(b"trusted.overlay."))
}

pub(crate) fn create_directories(path: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    for directory in
        path.ancestors().take_while(|directory| !directory.is_dir()).collect::<Vec<_>>().into_iter().rev()
    {
        match std::fs::create_dir(directory) {
            // Another request made it meanwhile.
            Err(_) if directory.is_dir() => {}
            made => made
                .and_then(|()| std::os::unix::fs::chown(directory, Some(uid), Some(gid)))
                .context(directory.display())?,
        }
    }
    Ok(())
}

/// Keeps a slow disk, or a FIFO, from stalling the agent's one thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::other)?
}
