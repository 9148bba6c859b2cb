//! The volume server's life: start, answer requests, stop.

use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};

use aenv_image::{ForeignBlobs, Registries};
use aenv_store::{Cache, Layers, Store, Uploader};
use serde::Serialize;

use crate::OUTAGE_PATIENCE;
use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::exports::Exports;
use crate::fuse::Mount;
use crate::ublk::Ublk;
use crate::wire::{DiskExport, Request, socket_in};
use crate::workers::Workers;

pub struct ServerConfig {
    /// Holds the socket, the mount and unsealed writes.
    pub directory: PathBuf,
    pub store: Store,
    pub cache: Cache,
    /// The most bytes that may be on this host alone.
    pub staging_size: u64,
    pub registries: Registries,
    /// With none: ublk where the kernel has it.
    pub export: Option<DiskExport>,
}

/// Serves until a client asks for a shutdown. No VMM of an earlier server in the same directory may still run.
pub fn serve(config: ServerConfig) -> io::Result<()> {
    let ServerConfig { directory, store, cache, staging_size, registries, export } = config;
    // `pkill aenv` reaches this process too, and the API server needs it to pause its sandboxes.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    keep_large_buffers_apart();
    let (drafts, passing) = (directory.join("drafts"), directory.join("passing"));
    for left_over in [&drafts, &passing] {
        let _ = std::fs::remove_dir_all(left_over);
        std::fs::create_dir_all(left_over)?;
    }

    let workers = Arc::new(Workers::new()?);
    let open_ublk = || Ublk::open(&directory, workers.clone());
    let ublk = match export {
        Some(DiskExport::Fuse) => None,
        Some(DiskExport::Ublk) => Some(open_ublk()?),
        None => open_ublk().inspect_err(|error| tracing::info!("disks use FUSE: {error}")).ok(),
    };
    let mount = Mount::new(&directory.join("exports"), workers)?;
    let layers = Layers::new(store.clone(), cache, OUTAGE_PATIENCE);
    let uploader = Arc::new(Uploader::new(store.clone(), layers.clone()));
    let (uploading, securing) = (uploader.clone(), uploader.clone());
    std::thread::Builder::new().name("securer".into()).spawn(move || securing.keep_securing())?;
    std::thread::Builder::new().name("uploader".into()).spawn(move || uploading.run())?;

    let budget = Arc::new(Budget::new(staging_size, drafts, passing, store.clone()));
    let compactor = Compactor { store, layers, budget, merges: Default::default(), turn: Default::default() };
    let exports = Arc::new(Exports::new(compactor, ForeignBlobs::new(registries)?, mount.directory(), ublk));

    let listener = aenv_process::listen(&socket_in(&directory))?;
    let (shutdown, shutdown_requested) = mpsc::channel();
    let served = exports.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (exports, shutdown) = (served.clone(), shutdown.clone());
            std::thread::spawn(move || answer(&stream, &exports, &shutdown));
        }
    });
    let _ = shutdown_requested.recv();
    exports.status().owners.iter().for_each(|owner| exports.detach(owner));
    uploader.secure()
}

/// Each FUSE thread has a buffer of 16 MiB, and uses little of it. Left to adapt, glibc would take those from its
/// heaps, and clear every page.
fn keep_large_buffers_apart() {
    #[cfg(target_env = "gnu")]
    for setting in [libc::M_MMAP_THRESHOLD, libc::M_TRIM_THRESHOLD] {
        // SAFETY: it takes two numbers, and locks the allocator while it changes them.
        unsafe { libc::mallopt(setting, 4 << 20) };
    }
}

fn answer(stream: &UnixStream, exports: &Exports, shutdown: &Sender<()>) {
    let mut line = String::new();
    if !matches!(BufReader::new(stream).read_line(&mut line), Ok(1..)) {
        return;
    }
    match serde_json::from_str(&line) {
        Ok(Request::Status) => reply(stream, Ok(exports.status())),
        Ok(Request::Attach { owner, volumes }) => reply(stream, exports.attach(owner, volumes)),
        Ok(Request::CopyChanges { owner, memory }) => reply(stream, exports.copy_changes(&owner, &memory)),
        Ok(Request::Seal { owner }) => reply(stream, exports.seal(&owner)),
        Ok(Request::Detach { owner }) => {
            exports.detach(&owner);
            reply(stream, Ok(()));
        }
        Ok(Request::WaitForRoom) => reply(stream, exports.budget.wait_to_import()),
        Ok(Request::Shutdown) => {
            reply(stream, Ok(()));
            let _ = shutdown.send(());
        }
        Err(error) => reply::<()>(stream, Err(error.into())),
    }
}

fn reply<T: Serialize>(mut stream: &UnixStream, outcome: io::Result<T>) {
    let line = serde_json::to_vec(&outcome.map_err(|error| error.to_string()));
    if let Err(error) = line.map_err(io::Error::from).and_then(|line| stream.write_all(&line)) {
        tracing::warn!("a client missed its reply: {error}");
    }
}
