//! The volume server's life: start, answer requests, stop.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::time::Duration;

use aenv_image::{ForeignBlobs, Registries};
use aenv_store::{Cache, Layers, Store, Uploader, is_outage};
use aenv_types::Id;
use rustix::net::RecvFlags;
use serde::Serialize;

use crate::budget::Budget;
use crate::compaction::Compactor;
use crate::exports::Exports;
use crate::fuse::Mount;
use crate::growing::draft_name;
use crate::keeper::Keeper;
use crate::ledger::Entry;
use crate::neighbours::{self, Relay};
use crate::space::Space;
use crate::spill::keep_spilling;
use crate::ublk::Ublk;
use crate::wire::{DiskExport, OUTAGE, Request, socket_in};
use crate::workers::Workers;

pub struct ServerConfig {
    /// Holds the socket, the mount and unsealed writes.
    pub directory: PathBuf,
    pub store: Store,
    /// The cache's directory and size.
    pub cache: (PathBuf, u64),
    /// The most bytes that may be on this host alone.
    pub staging_size: u64,
    pub registries: Registries,
    pub export: DiskExport,
    /// Calls [`crate::keep`] on the directory.
    pub keeper: Command,
}

/// Serves until a client asks for a shutdown. Unless an earlier server has left a keeper, none of its VMMs may still run.
pub fn serve(config: ServerConfig) -> io::Result<()> {
    let ServerConfig { directory, store, cache, staging_size, registries, export, keeper: keep } = config;
    // `pkill aenv` reaches this process too, and the API server needs it to pause its sandboxes. The keeper inherits this.
    // SAFETY: ignoring a signal installs no handler.
    unsafe { libc::signal(libc::SIGTERM, libc::SIG_IGN) };
    let only_one = File::open(&directory)?;
    only_one.try_lock().map_err(|_| io::Error::other("another is running"))?;
    // At once, so that a takeover that is under way is found and not begun again.
    let listener = aenv_host::listen(&socket_in(&directory))?;

    let (keeper, workers) = (Keeper::default(), Arc::new(Workers::new()?));
    let [drafts, passing, ledgers, mountpoint] =
        ["drafts", "passing", "ledgers", "exports"].map(|name| directory.join(name));
    [&drafts, &passing, &ledgers].into_iter().try_for_each(fs::create_dir_all)?;
    let (mount, inherited) = match keeper.inherit(&directory) {
        Some(connection) => {
            (Mount::take_over(&mountpoint, connection, workers.clone())?, Entry::read_all(&ledgers)?)
        }
        None => (Mount::new(&mountpoint, workers.clone())?, Vec::new()),
    };
    remove_unclaimed(&[&drafts, &passing, &ledgers], &inherited)?;

    let needs_ublk =
        inherited.iter().flat_map(|(_, entry)| entry).flat_map(|it| it.places).any(|it| it.is_ublk);
    let ublk =
        (needs_ublk || export == DiskExport::Ublk).then(|| Ublk::open(&directory, workers)).transpose()?;
    let relay = Arc::new(Relay::in_directory(&directory));
    // A read is tried once. The workers repeat it, and keep no thread in between.
    let layers = Layers::among(Some(relay), store.clone(), Cache::open(&cache.0, cache.1)?, Duration::ZERO);
    let uploader = Arc::new(Uploader::new(store.clone(), layers.clone()));
    let budget = Arc::new(Budget::new(staging_size, drafts, passing, Space::new(&directory), store.clone()));
    let compactor = Compactor {
        store,
        layers: layers.clone(),
        budget,
        merges: Default::default(),
        turn: Default::default(),
    };
    let exports = Arc::new(Exports::new(compactor, ForeignBlobs::new(registries)?, mount, ublk, ledgers));
    take_over(&exports, inherited)?;
    if exports.mount.can_resend {
        keeper.maintain(&directory, keep, exports.mount.connection().try_clone_to_owned()?)?;
    }

    // Only now, since the uploader removes staged layers that nothing has open.
    let (uploading, securing, budget) = (uploader.clone(), uploader.clone(), exports.budget.clone());
    std::thread::Builder::new().name("securer".into()).spawn(move || securing.keep_securing())?;
    std::thread::Builder::new().name("uploader".into()).spawn(move || uploading.run())?;
    std::thread::Builder::new().name("space".into()).spawn(move || budget.space.watch(&budget.store))?;
    let compactor = exports.compactor.clone();
    std::thread::Builder::new().name("pruner".into()).spawn(move || compactor.keep_pruning())?;
    let (spilling, is_store_far) = (exports.clone(), layers.is_store_far());
    std::thread::Builder::new()
        .name("spiller".into())
        .spawn(move || keep_spilling(&spilling, is_store_far))?;
    let (shutdown, shutdown_requested) = mpsc::channel();
    let served = exports.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let (exports, layers, shutdown) = (served.clone(), layers.clone(), shutdown.clone());
            std::thread::spawn(move || answer(&stream, &exports, &layers, &shutdown));
        }
    });

    let _ = shutdown_requested.recv();
    keeper.dismiss();
    exports.status().owners.iter().for_each(|owner| exports.detach(owner));
    exports.mount.unmount();
    uploader.secure()
}

fn remove_unclaimed(directories: &[&Path], inherited: &[(Id, io::Result<Entry>)]) -> io::Result<()> {
    let drafts = inherited.iter().flat_map(|(_, entry)| entry).flat_map(|entry| [&entry.disk, &entry.memory]);
    let owners = inherited.iter().map(|(owner, _)| owner.to_string());
    let claimed: HashSet<_> = drafts.map(|progress| draft_name(&progress.draft)).chain(owners).collect();
    for directory in directories {
        for path in fs::read_dir(directory)?.flatten().map(|file| file.path()) {
            if !claimed.contains(&*path.file_stem().unwrap_or_default().to_string_lossy()) {
                fs::remove_file(path)?;
            }
        }
    }
    Ok(())
}

/// One at a time, because two of them may share an export.
fn take_over(exports: &Exports, inherited: Vec<(Id, io::Result<Entry>)>) -> io::Result<()> {
    let places = inherited.into_iter().filter_map(|(owner, entry)| exports.take_over(owner, entry));
    let devices: HashSet<_> =
        places.filter(|own| own.is_ublk).flat_map(|own| [own.image, own.disk]).collect();
    exports.mount.start_answering();
    exports.ublk.iter().try_for_each(|ublk| ublk.remove_all_but(&devices))
}

fn answer(stream: &UnixStream, exports: &Exports, layers: &Layers, shutdown: &Sender<()>) {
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
        Ok(Request::WaitForRoom) => reply(stream, exports.budget.wait_to_import()),
        Ok(Request::ReadLayer { layer, range }) => {
            // The other node then asks the store, and hears the cause itself.
            let _ =
                layers.read_for_neighbour(&layer, range).and_then(|it| neighbours::answer_with(&it, stream));
        }
        // Its client has died, and the next may have given the same owner other volumes.
        Ok(_) if !is_awaited() => {}
        Ok(Request::Attach { owner, volumes }) => reply(stream, exports.attach(owner, volumes, is_awaited)),
        Ok(Request::CopyChanges { owner, memory }) => {
            reply(stream, exports.attachment(&owner).and_then(|own| own.copy_changes(&memory)));
        }
        Ok(Request::Seal { owner }) => reply(stream, exports.seal(&owner)),
        Ok(Request::Detach { owner }) => {
            exports.detach(&owner);
            reply(stream, Ok(()));
        }
        Ok(Request::KeepOnlyMemories(stacks)) => {
            exports.keep_only_memories(&stacks);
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
    let line = serde_json::to_vec(&outcome.map_err(describe));
    if let Err(error) = line.map_err(io::Error::from).and_then(|line| stream.write_all(&line)) {
        tracing::warn!("a client missed its reply: {error}");
    }
}
