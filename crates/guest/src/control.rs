//! Serves the host's control requests: waking the guest, mounting its root, and reporting on it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use aenv_guest_protocol::control::{self, Activity, Identity, LogEntry, Mount, Usage, Wake};
use aenv_sync::blocking;
use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use tokio::sync::watch;

use crate::disk::Disk;
use crate::error::Context;
use crate::installed::Installed;
use crate::journal::Journal;
use crate::process::Processes;
use crate::rpc::{Result, Unary};
use crate::usage::Sampler;
use crate::wake::{self, Randomness};
use crate::{activity, export, names, root, tunnel};

struct Service {
    identity: watch::Sender<Identity>,
    randomness: Randomness,
    disk: Disk,
    journal: Journal,
    sampler: Sampler,
    processes: Arc<Processes>,
}

type Shared = State<Arc<Service>>;

pub(crate) fn routes(
    identity: watch::Sender<Identity>,
    disk: Disk,
    journal: Journal,
    processes: Arc<Processes>,
) -> io::Result<Router> {
    let sampler = Sampler::new(journal.clone());
    let service = Service { identity, randomness: Randomness::open()?, disk, journal, sampler, processes };
    Ok(Router::new()
        .route(control::WAKE_PATH, post(wake))
        .route(control::MOUNT_PATH, post(mount))
        .route(control::FREEZE_PATH, post(freeze))
        .route(control::SYNC_PATH, post(sync))
        .route(control::ACTIVITY_PATH, post(activity))
        .route(control::USAGE_PATH, post(usage))
        .route(control::JOURNAL_PATH, post(log))
        .route(control::EXPORT_PATH, post(export::root))
        .route(control::TUNNEL_PATH, post(tunnel::open))
        .with_state(Arc::new(service)))
}

async fn wake(State(service): Shared, Unary(request): Unary<Wake>) -> Result<()> {
    wake::set_clock(request.now).context("set the clock")?;
    service.randomness.reseed(request.entropy).context("reseed")?;
    service.disk.thaw().await;
    let are_new = service.identity.borrow().env != request.identity.env;
    if are_new && let Err(error) = wake::publish_variables(&request.identity.env) {
        service.journal.warn(&format!("running processes will not see this sandbox's variables: {error}"));
    }
    service.identity.send_replace(request.identity);
    Ok(())
}

async fn mount(State(service): Shared, Unary(request): Unary<Mount>) -> Result<()> {
    let assembled = root::assemble(&request)?;
    Installed::new(assembled.disk.try_clone()?, service.identity.subscribe(), service.journal.clone())
        .start()?;
    service.disk.set(assembled.disk, assembled.uppers).await;
    if assembled.is_new
        && let Err(error) = names::install()
    {
        service.journal.warn(&format!("names will not resolve, because /etc cannot be written: {error}"));
    }
    tokio::spawn(service.sampler.clone().run());
    // As Docker does. If this fails, so will the first command, which is where the user looks.
    let _ = service.identity.borrow().working_dir.as_ref().map(std::fs::create_dir_all);
    Ok(())
}

async fn freeze(State(service): Shared, _: Unary<()>) -> Result<()> {
    Ok(service.disk.freeze().await.context("freeze the disk")?)
}

async fn sync(State(service): Shared, _: Unary<()>) -> Result<()> {
    Ok(service.disk.sync().await.context("write out the files")?)
}

async fn activity(State(service): Shared, _: Unary<()>) -> Result<Json<Activity>> {
    let activity = blocking(|| Result::Ok(activity::measure())).await?;
    Ok(Json(Activity {
        is_working: activity.is_working || service.processes.has_keyed_command(),
        ..activity
    }))
}

async fn usage(State(service): Shared, _: Unary<()>) -> Json<Vec<Usage>> {
    Json(service.sampler.samples())
}

async fn log(State(service): Shared, _: Unary<()>) -> Json<VecDeque<LogEntry>> {
    service.sampler.report_oom_kills();
    Json(service.journal.entries())
}
