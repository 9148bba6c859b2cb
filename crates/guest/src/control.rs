//! Serves the host's control requests: waking the guest, mounting its root, and reporting on it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{fs, io};

use aenv_guest_protocol::control::{
    self, Activity, Addition, LogEntry, Mount, Partition, Setup, Usage, Wake, Woken,
};
use aenv_guest_protocol::results::{self, Results};
use aenv_sync::blocking;
use axum::extract::{ConnectInfo, State};
use axum::routing::post;
use axum::{Json, Router};
use rustix::mount::{UnmountFlags, unmount};

use crate::agent::Agent;
use crate::boot::KERNEL_MOUNTS;
use crate::disk::Upper;
use crate::error::Context;
use crate::process::{Processes, Socket};
use crate::rpc::{Error, Result, Unary};
use crate::usage::Sampler;
use crate::wake::{self, Randomness};
use crate::{activity, additions, cgroup, export, installed, names, os, overlay, root, tunnel};

struct Service {
    agent: Agent,
    randomness: Randomness,
    sampler: Sampler,
    processes: Arc<Processes>,
}

type Shared = State<Arc<Service>>;

pub(crate) fn routes(agent: Agent, processes: Arc<Processes>) -> io::Result<Router<Agent>> {
    let sampler = Sampler::new(agent.journal.clone(), agent.oom_kills.clone());
    let service = Service { agent, randomness: Randomness::open()?, sampler, processes };
    Ok(Router::new()
        .route(control::WAKE_PATH, post(wake))
        .route(control::MOUNT_PATH, post(mount))
        .route(control::JOIN_PATH, post(join))
        .route(control::SETUP_PATH, post(set_up))
        .route(control::FREEZE_PATH, post(freeze))
        .route(control::SYNC_PATH, post(sync))
        .route(control::ACTIVITY_PATH, post(activity))
        .route(control::USAGE_PATH, post(usage))
        .route(control::JOURNAL_PATH, post(log))
        .route(results::PATH, post(results))
        .route(control::EXPORT_PATH, post(export::root))
        .with_state(Arc::new(service))
        .merge(tunnel::routes()))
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
    agent.containers.note_wake(now);
    agent.containers.remove(&request.identity.removed_services).await;
    agent.identity.send_replace(request.identity);
    Ok(Json(Woken { time_spent: socket.silence(), has_setup: !agent.setup.is_empty() }))
}

async fn mount(State(service): Shared, Unary(request): Unary<Mount>) -> Result<()> {
    let agent = &service.agent;
    let assembled = root::assemble(&request)?;
    if !request.is_for_services {
        installed::start(assembled.disk.try_clone()?, agent.clone())?;
    }
    agent.containers.set_images(assembled.images);
    agent.disk.set(assembled.disk, assembled.uppers, assembled.new_layers).await;
    request.memory_bytes.map(cgroup::show_size).transpose().context("set the control group's limits")?;
    if request.is_for_services {
        let identity = agent.identity.borrow().clone();
        agent.containers.restore_services(&identity, agent.journal.clone()).await?;
    } else if let Err(error) = names::install(assembled.is_new) {
        agent.journal.warn(&format!("names will not resolve, because /etc cannot be written: {error}"));
    }
    tokio::spawn(service.sampler.clone().run());
    // As Docker does. If this fails, so will the first command, which is where the user looks.
    let _ = agent.identity.borrow().working_dir.as_ref().map(std::fs::create_dir_all);
    Ok(())
}

async fn join(State(service): Shared, Unary(layers): Unary<Vec<Partition>>) -> Result<()> {
    let agent = service.agent.clone();
    let first = layers.first().and_then(|layer| layer.added.clone());
    let Addition { path, name } = first.ok_or_else(|| Error::invalid("the image has no name"))?;
    let images = agent.containers.images()?;
    images.add(&name, &layers);
    let Some(path) = path else { return Ok(()) };
    let disk = agent.disk.path().await?.display().to_string();
    blocking(move || {
        let (overlay, name, _) = additions::writable(&disk, &name, &images.lowers(&name)?)?;
        let adding = || {
            fs::create_dir_all(&path)?;
            let place = fs::canonicalize(&path)?;
            if place.parent().is_none() || KERNEL_MOUNTS.iter().any(|kernels| place.starts_with(kernels)) {
                return Err(io::Error::other("that would hide the root, or the kernel's own files"));
            }
            overlay::attach(&overlay, &place)?;
            let shown = agent.containers.show_in_main(&place);
            shown.inspect_err(|_| _ = unmount(&place, UnmountFlags::DETACH)).map(|()| place)
        };
        let place = adding().map_err(|error| Error::invalid(format!("add a layer at {path}: {error}")))?;
        agent.disk.add_upper(Upper { place, name });
        Ok(())
    })
    .await
}

async fn set_up(State(service): Shared, Unary(setup): Unary<Setup>) -> Result<()> {
    service.agent.setup.replace(setup).await
}

async fn freeze(State(service): Shared, _: Unary<()>) -> Result<()> {
    service.agent.setup.sync_volumes().await?;
    Ok(service.agent.disk.freeze().await.context("freeze the disk")?)
}

async fn sync(State(service): Shared, _: Unary<()>) -> Result<()> {
    service.agent.setup.sync_volumes().await?;
    Ok(service.agent.disk.sync().await.context("write out the files")?)
}

async fn activity(State(service): Shared, _: Unary<()>) -> Result<Json<Activity>> {
    let timers = activity::timers();
    let work = service.processes.has_keyed_command().then(|| "a command with a key runs".into());
    let services = service.agent.containers.addresses();
    blocking(move || Ok(Json(activity::measure(timers, work, &services)))).await
}

async fn usage(State(service): Shared, _: Unary<()>) -> Json<Vec<Usage>> {
    Json(service.sampler.samples())
}

async fn log(State(service): Shared, _: Unary<()>) -> Json<VecDeque<LogEntry>> {
    service.agent.oom_kills.check();
    Json(service.agent.journal.entries())
}

async fn results(State(service): Shared, Unary(ids): Unary<Vec<String>>) -> Json<Results> {
    service.agent.oom_kills.check();
    Json(service.agent.results.of(ids))
}
