//! Serves the host's control requests: waking the guest, mounting its root, and reporting on it.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use aenv_guest_protocol::control::{self, Activity, LogEntry, Mount, Usage, Wake, Woken};
use aenv_sync::blocking;
use axum::extract::{ConnectInfo, State};
use axum::routing::post;
use axum::{Json, Router};

use crate::agent::Agent;
use crate::container::Container;
use crate::error::Context;
use crate::process::{Processes, Socket};
use crate::rpc::{Result, Unary};
use crate::usage::Sampler;
use crate::wake::{self, Randomness};
use crate::{activity, cgroup, export, installed, names, os, root, tunnel};

struct Service {
    agent: Agent,
    randomness: Randomness,
    sampler: Sampler,
    processes: Arc<Processes>,
    container: Arc<Container>,
}

type Shared = State<Arc<Service>>;

pub(crate) fn routes(
    agent: Agent,
    processes: Arc<Processes>,
    container: Arc<Container>,
) -> io::Result<Router<Agent>> {
    let sampler = Sampler::new(agent.journal.clone());
    let service = Service { agent, randomness: Randomness::open()?, sampler, processes, container };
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

async fn wake(
    State(service): Shared,
    socket: ConnectInfo<Socket>,
    Unary(request): Unary<Wake>,
) -> Result<Json<Woken>> {
    let agent = &service.agent;
    let now = request.now + socket.silence();
    // After a sleep the clock is nearly right already, and a request that was slow to arrive would set it back.
    if !request.has_slept || now > os::since_epoch() {
        wake::set_clock(now).context("set the clock")?;
    }
    if request.has_slept {
        wake::reprogram_timers().context("reprogram the timers")?;
    }
    service.randomness.reseed(request.entropy).context("reseed")?;
    agent.disk.thaw().await;
    let are_new = agent.identity.borrow().env != request.identity.env;
    if are_new && let Err(error) = wake::publish_variables(&request.identity.env) {
        agent.journal.warn(&format!("running processes will not see this sandbox's variables: {error}"));
    }
    service.container.note_wake(now);
    agent.identity.send_replace(request.identity);
    Ok(Json(Woken { time_spent: socket.silence() }))
}

async fn mount(State(service): Shared, Unary(request): Unary<Mount>) -> Result<()> {
    let agent = &service.agent;
    let assembled = root::assemble(&request)?;
    installed::start(assembled.disk.try_clone()?, agent.clone())?;
    agent.disk.set(assembled.disk, assembled.uppers).await;
    request.memory_bytes.map(cgroup::show_size).transpose().context("set the control group's limits")?;
    if let Err(error) = names::install(assembled.is_new) {
        agent.journal.warn(&format!("names will not resolve, because /etc cannot be written: {error}"));
    }
    tokio::spawn(service.sampler.clone().run());
    // As Docker does. If this fails, so will the first command, which is where the user looks.
    let _ = agent.identity.borrow().working_dir.as_ref().map(std::fs::create_dir_all);
    Ok(())
}

async fn freeze(State(service): Shared, _: Unary<()>) -> Result<()> {
    Ok(service.agent.disk.freeze().await.context("freeze the disk")?)
}

async fn sync(State(service): Shared, _: Unary<()>) -> Result<()> {
    Ok(service.agent.disk.sync().await.context("write out the files")?)
}

async fn activity(State(service): Shared, _: Unary<()>) -> Result<Json<Activity>> {
    let timers = activity::timers();
    let work = service.processes.has_keyed_command().then(|| "a command with a key runs".into());
    blocking(|| Ok(Json(activity::measure(timers, work)))).await
}

async fn usage(State(service): Shared, _: Unary<()>) -> Json<Vec<Usage>> {
    Json(service.sampler.samples())
}

async fn log(State(service): Shared, _: Unary<()>) -> Json<VecDeque<LogEntry>> {
    service.sampler.report_oom_kills();
    Json(service.agent.journal.entries())
}
