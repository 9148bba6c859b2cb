//! The storage daemon's main function: it starts, answers requests and stops.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use aenv_image::{Registries, RegistryBlobs};
use aenv_store::{Cache, Layers, Store, Uploader, is_outage};
use rustix::net::RecvFlags;
use serde::Serialize;

use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::exports::{Exports, Live};
use crate::fd_holder::FdHolder;
use crate::fuse::Mount;
use crate::neighbours::{self, Relay};
use crate::recovery::{self, RecoveryRecord};
use crate::space::Space;
use crate::spill::keep_spilling;
use crate::ublk::Ublk;
use crate::wire::{DiskExport, OUTAGE, Request, socket_in};
use crate::workers::Workers;

pub struct DaemonConfig {
    /// Holds the socket, the mount and unsealed writes.
    pub directory: PathBuf,
    pub store: Store,
    /// The cache's directory and size.
    pub cache: (PathBuf, u64),
    /// The most bytes that may exist only on this host.
    pub staging_size: u64,
    pub registries: Registries,
    pub export: DiskExport,
    /// The command that starts the FD holder. It must call [`crate::hold_connection`] on the directory.
    pub fd_holder: Command,
}

/// Serves until a client asks for a shutdown. A previous daemon's VMMs must be gone, unless it left an FD holder.
pub fn serve(config: DaemonConfig) -> io::Result<()> {
    let DaemonConfig { directory, store, cache, export, .. } = config;
    // `pkill aenv` must spare this process and the FD holder, because the API server needs them to pause its sandboxes.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    let only_one = File::open(&directory)?;
    only_one.try_lock().map_err(|_| io::Error::other("another is running"))?;
    // Listen first, so that a supervisor finds a takeover that is under way and does not begin another.
    let listener = aenv_host::listen(&socket_in(&directory))?;

    let fd_holder = FdHolder::default();
    let workers = Arc::new(Workers::new()?);
    let [writable, passing, records, mountpoint] =
        ["drafts", "passing", recovery::DIRECTORY, "exports"].map(|name| directory.join(name));
    [&writable, &passing, &records].into_iter().try_for_each(fs::create_dir_all)?;
    let (mount, inherited) = match fd_holder.inherit(&directory) {
        Some(connection) => {
            (Mount::take_over(&mountpoint, connection, workers.clone())?, RecoveryRecord::read_all(&records)?)
        }
        None => (Mount::new(&mountpoint, workers.clone())?, Vec::new()),
    };
    recovery::remove_unclaimed(&[&writable, &passing, &records], &inherited)?;

    let needs_ublk =
        inherited.iter().flat_map(|(_, record)| record).flat_map(|it| it.places).any(|it| it.is_ublk);
    let ublk =
        (needs_ublk || export == DiskExport::Ublk).then(|| Ublk::open(&directory, workers)).transpose()?;
    let relay = Arc::new(Relay::in_directory(&directory));
    // Each read is tried once. The workers retry it, and hold no thread between attempts.
    let layers = Layers::new(store.clone(), Cache::open(&cache.0, cache.1)?, Duration::ZERO, Some(relay));
    let uploader = Arc::new(Uploader::new(layers.clone()));
    let budget = Arc::new(Budget::new(config.staging_size, writable, passing, Space::new(&directory), store));
    let connection = mount.connection_for_successor()?;
    let exports = Arc::new(Exports {
        compactor: Arc::new(Compactor::new(layers.clone(), budget.clone())),
        layers,
        budget,
        registry_blobs: RegistryBlobs::new(config.registries)?,
        mount,
        ublk,
        records,
        memory_files: Default::default(),
        live: Live::default(),
    });
    exports.recover(inherited);
    exports.start_answering()?;
    if let Some(connection) = connection {
        fd_holder.maintain(&directory, config.fd_holder, connection)?;
    }

    // These start after the takeover, because the uploader removes staged layers that nothing has open.
    spawn("securer", uploader.clone(), |uploader| uploader.keep_securing())?;
    spawn("uploader", uploader.clone(), |uploader| {
        // Compression yields to the requests that follow a capture. This is for the thread and those that it starts.
        let _ = rustix::process::nice(10);
        uploader.run()
    })?;
    spawn("space", exports.budget.clone(), |budget| budget.watch_space())?;
    spawn("pruner", exports.compactor.clone(), |compactor| compactor.keep_pruning())?;
    spawn("memory", exports.clone(), |exports| exports.memory_files.keep_pruning())?;
    spawn("spiller", exports.clone(), |exports| keep_spilling(&exports))?;
    let (shutdown, shutdown_requested) = mpsc::channel();
    let served = exports.clone();
    let handler = move |stream| answer(&stream, &served, &shutdown);
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let handler = handler.clone();
            std::thread::spawn(move || handler(stream));
        }
    });

    let _ = shutdown_requested.recv();
    fd_holder.dismiss();
    exports.shut_down();
    uploader.secure()
}

fn spawn<T: Send + 'static>(name: &str, state: T, work: fn(T)) -> io::Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(move || work(state)).map(drop)
}

fn answer(mut stream: &UnixStream, exports: &Exports, shutdown: &Sender<()>) {
    let mut line = String::new();
    if !matches!(BufReader::new(stream).read_line(&mut line), Ok(1..)) {
        return;
    }
    let is_awaited =
        || rustix::net::recv(stream, &mut [0], RecvFlags::DONTWAIT) == Err(rustix::io::Errno::AGAIN);
    match serde_json::from_str(&line) {
        Ok(Request::Status) => reply(stream, Ok(exports.status())),
        Ok(Request::Faults) => reply(stream, Ok(exports.faults())),
        Ok(Request::IsStalled { owner }) => {
            reply(stream, exports.attachment(&owner).map(|own| own.is_stalled()))
        }
        Ok(Request::DiskTraffic { owner }) => {
            reply(stream, exports.attachment(&owner).map(|own| own.disk_drive.content.traffic()))
        }
        Ok(Request::WaitForRoom) => reply(stream, exports.budget.wait_to_import()),
        Ok(Request::ReadLayer { layer, range }) => {
            // On a failure the other node reads from the store, and learns the cause there.
            let piece = exports.layers.read_for_neighbour(&layer, range);
            let _ = piece.and_then(|piece| neighbours::answer_with(&piece, stream));
        }
        // The client has died, and the next one may have given the same owner other devices.
        Ok(_) if !is_awaited() => {}
        Ok(Request::Attach { owner, devices, takes_overlay }) => {
            match exports.attach(owner, devices, takes_overlay, is_awaited) {
                Ok((files, overlay)) => {
                    reply(stream, Ok(files));
                    let _ = overlay.map(|pages| stream.write_all(&pages.bytes));
                }
                Err(error) => reply::<()>(stream, Err(error)),
            }
        }
        Ok(Request::CopyChanges { owner, memory }) => {
            reply(stream, exports.attachment(&owner).and_then(|own| own.copy_changes(&memory)));
        }
        Ok(Request::MoveDump { owner, path }) => {
            reply(stream, exports.attachment(&owner).and_then(|own| own.move_dump(&path)));
        }
        Ok(Request::ExtendImage { owner, image }) => reply(stream, exports.extend_image(&owner, image)),
        Ok(Request::Seal { owner }) => reply(stream, exports.seal(&owner)),
        Ok(Request::Detach { owner }) => {
            exports.detach(&owner);
            reply(stream, Ok(()));
        }
        Ok(Request::KeepOnlyMemories(stacks)) => {
            exports.memory_files.keep_only(&stacks);
            reply(stream, Ok(()));
        }
        Ok(Request::EmptyMemoryCache) => {
            exports.memory_files.empty_cache();
            reply(stream, Ok(()));
        }
        Ok(Request::Shutdown) => {
            reply(stream, Ok(()));
            let _ = shutdown.send(());
        }
        Err(error) => reply::<()>(stream, Err(error.into())),
    }
}

fn reply<T: Serialize>(mut stream: &UnixStream, outcome: io::Result<T>) {
    let describe = |error| if is_outage(&error) { format!("{OUTAGE}{error}") } else { error.to_string() };
    let line = serde_json::to_string(&outcome.map_err(describe));
    if let Err(error) =
        line.map_err(io::Error::from).and_then(|line| stream.write_all((line + "\n").as_bytes()))
    {
        tracing::warn!("a client missed its reply: {error}");
    }
}
