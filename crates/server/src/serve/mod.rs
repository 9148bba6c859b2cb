//! `aenv serve`: a [supervisor], and a worker that [prepares](prepare) the server's parts, [serves](worker) with them,
//! and on a reload [hands over](handover) to the next.

mod handover;
mod parts;
mod prepare;
mod signals;
#[cfg(feature = "simulation")]
pub(crate) mod simulation;
mod supervisor;
mod worker;

use std::process::ExitCode;

use anyhow::{Result, anyhow};

use self::handover::Predecessor;
pub(crate) use self::parts::volume_server;
use self::prepare::Prepared;
use self::signals::Stop;
pub(crate) use self::supervisor::supervise;
use crate::config::{Config, ServeFlags, Tls};
use crate::home::Home;
use crate::host::{Assets, check_firecracker};
use crate::{listener, tls};

/// Fails if the settings would keep a server from starting.
pub(crate) async fn check(home: &Home, flags: ServeFlags) -> Result<()> {
    let config = Config::load(home, flags)?;
    check_firecracker(&Assets::of(home), config.vmm).await?;
    match config.tls {
        Some(given @ Tls::Given { .. }) => tls::acceptor(&given, home).map(drop),
        _ => Ok(()),
    }
}

pub(crate) fn work(home: &Home, flags: ServeFlags, supervisor: i32) -> Result<ExitCode> {
    supervisor::attach_to(supervisor)?;
    let mut stop = Stop::listen()?;
    // Every VM takes several descriptors here, and one for each of its layers in the storage daemon.
    aenv_host::raise_file_limit()?;
    // Every VMM inherits this setting. Huge pages would round up a VMM's own memory, and cannot help its guest's,
    // which is a mapped file.
    rustix::thread::disable_transparent_huge_pages(true)?;
    let (predecessor, socket) = Predecessor::find(&home.run("handover"))?.unzip();
    let inheritance = predecessor.as_ref().map(|it| it.greeting.clone()).zip(socket);

    let runtime = runtime()?;
    let prepared = runtime.block_on(async {
        tokio::select! {
            prepared = Prepared::open(home, flags, inheritance) => prepared,
            // A first worker may have sandboxes to pause, so it stops only once it is ready.
            () = stop.received(), if predecessor.is_some() => Err(anyhow!("the server is stopping")),
        }
    });
    let outcome = match (prepared, predecessor) {
        (Ok(prepared), predecessor) => runtime.block_on(worker::run(home, prepared, predecessor, stop)),
        (Err(error), Some(predecessor)) => {
            predecessor.report_failure(&error).map(|()| ExitCode::FAILURE).or(Err(error))
        }
        (Err(error), None) => Err(error),
    };
    runtime.shutdown_background();
    outcome
}

fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    // Every request may have a thread that waits for the store, and the others must still find one.
    let threads = 2 * listener::LIMITS.connections;
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    // A debug build's nested futures need more stack than the usual 2 MiB. Only the part that is used costs memory.
    builder.enable_all().max_blocking_threads(threads).thread_stack_size(8 << 20).build()
}
