//! All services together: starting them as `compose up --wait` does, and showing their files for a diff.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::Arc;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::container::{Action, Logs, MountSource, Phase, Spec, Status};
use aenv_guest_protocol::frames;
use aenv_guest_protocol::service::{Condition, Dependency, Service};
use aenv_sync::blocking;
use futures_util::future::try_join_all;
use futures_util::{StreamExt, TryStreamExt};
use rustix::fs::CWD;
use rustix::mount::{OpenTreeFlags, open_tree};

use super::lifecycle::Container;
use super::mounts::{Mounts, Sources};
use super::registry::Containers;
use super::volumes;
use crate::disk::Upper;
use crate::overlay;
use crate::rpc::{Error, Result};

/// How much of its output the error about a service quotes.
const LAST_LINES: u64 = 20;

/// A service may crash until another one is ready, so only this many restarts count as a failure. They take half a minute.
const MAX_RESTARTS: u32 = 8;

/// `on_failure` decides whether a service's failure ends it all.
pub(super) async fn up(
    containers: &Containers,
    specs: Vec<Spec>,
    on_failure: &(dyn Fn(Error) -> Result<()> + Sync),
) -> Result<()> {
    let services = Vec::from_iter(specs.into_iter().filter_map(|spec| Some((spec.service.clone()?, spec))));
    let by_name: HashMap<_, _> =
        services.iter().map(|(it, spec)| (it.name.as_str(), containers.get(&spec.key))).collect();
    // Which of them is the main one must be known before any starts.
    services.iter().for_each(|(_, spec)| containers.get(&spec.key).set_spec(Arc::new(spec.clone())));
    let by_name = &by_name;
    try_join_all(services.iter().map(|(Service { name, dependencies, .. }, spec)| async move {
        for Dependency { service, condition } in dependencies {
            let other = by_name
                .get(service.as_str())
                .ok_or_else(|| Error::invalid(format!("there is no service {service}")))?;
            until(service, other, |status| meets(status, *condition)).await.or_else(on_failure)?;
        }
        let own = &by_name[name.as_str()];
        containers.act(own.clone(), Action::Start(spec.clone().into(), 0), None).await?;
        until(name, own, is_ready).await.or_else(on_failure)
    }))
    .await?;
    for (service, spec) in &services {
        // One that was ready at first may have ended since, and commands need the main one.
        let is_well = |status: &Status| match service.is_main && status.phase == Phase::Exited {
            true => Some(false),
            false => is_ready(status),
        };
        until(&service.name, &containers.get(&spec.key), is_well).await.or_else(on_failure)?;
    }
    Ok(())
}

/// `None` means that it is too early to say.
fn meets(status: &Status, condition: Condition) -> Option<bool> {
    match (condition, status.phase) {
        _ if !status.error.is_empty() => Some(false),
        (_, Phase::Created) => None,
        (Condition::Started, _) => Some(true),
        _ if status.restarts >= MAX_RESTARTS => Some(false),
        (Condition::Completed, phase) => (phase == Phase::Exited).then_some(status.exit_code == 0),
        (Condition::Healthy, Phase::Restarting) => None,
        (Condition::Healthy, _) => status.health.as_ref().map_or(Some(false), |health| health.is_healthy),
    }
}

fn is_ready(status: &Status) -> Option<bool> {
    match status.phase {
        Phase::Exited => meets(status, Condition::Completed),
        _ if status.health.is_some() || status.phase == Phase::Restarting => {
            meets(status, Condition::Healthy)
        }
        _ => meets(status, Condition::Started),
    }
}

async fn until(name: &str, container: &Container, verdict: impl Fn(&Status) -> Option<bool>) -> Result<()> {
    let status = container.status_when(|status| verdict(status).is_some()).await;
    if verdict(&status) == Some(true) {
        return Ok(());
    }
    let cause = match status {
        Status { error, .. } if !error.is_empty() => format!("did not start: {error}"),
        Status { phase: Phase::Exited, exit_code: 0, .. } => {
            "has ended: give it a command that stays, such as `sleep infinity`".into()
        }
        Status { phase: Phase::Exited, exit_code, .. } => format!("has exited with the status {exit_code}"),
        Status { restarts: MAX_RESTARTS.., .. } => "keeps exiting".into(),
        Status { health: Some(mut health), .. } => {
            format!(
                "is unhealthy: {}",
                health.log.pop().map(|result| result.output).unwrap_or_default().trim()
            )
        }
        _ => "has no health check to wait for: give it one".into(),
    };
    let log = container.read_log(Logs { tail: Some(LAST_LINES), ..Logs::default() }).await?;
    let mut log = frames::Reader::new(tokio_util::io::StreamReader::new(log.into_stream().boxed()));
    let mut message = format!("the service {name} {cause}\n");
    while let Ok(Some((_, line))) = log.next().await {
        message += &String::from_utf8_lossy(&line);
    }
    Err(Error::new(Code::FailedPrecondition, message.trim_end()))
}

/// This runs in a VM in which no other process has run.
pub(super) async fn expose(containers: &Containers, specs: Vec<Spec>) -> io::Result<()> {
    let shared = containers.shared.clone();
    let sources = Sources { disk: shared.disk.path().await?, images: shared.images()?, layers: Vec::new() };
    blocking(move || {
        for mut spec in specs {
            // The older side of a diff may be from before the relay's first copy.
            let is_there = |volume| volumes::directory(&sources.disk, &volume).exists();
            spec.mounts.retain(
                |mount| !matches!(&mount.source, MountSource::Bind(volume) if !is_there(volume.clone())),
            );
            let Some(service) = spec.service.as_ref().filter(|it| sources.images.has(&it.image)) else {
                continue;
            };
            let whole = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::AT_RECURSIVE;
            let mounts = Mounts::make(&spec, &sources, None)?;
            let (tree, targets) = mounts.of_runs.enter(|| {
                let targets = spec.mounts.iter().map(|mount| Path::new(&mount.target).canonicalize());
                io::Result::Ok((open_tree(CWD, "/", whole)?, targets.collect::<io::Result<Vec<_>>>()?))
            })?;
            let root = service.root_in_diffs();
            overlay::attach(&tree, &root)?;
            let add = |place, directory: &Path| {
                shared.disk.add_upper(Upper { place, name: directory.display().to_string() });
            };
            let none = Path::new("");
            add(root.clone(), &volumes::container_directory(none, &spec.key).join("upper"));
            for (mount, target) in spec.mounts.iter().zip(targets) {
                let place = root.join(target.strip_prefix("/").unwrap_or(&target));
                match &mount.source {
                    MountSource::Volume { volume, .. } | MountSource::Bind(volume) => {
                        add(place, &volumes::directory(none, volume));
                    }
                    MountSource::Image { image, path } => {
                        add(place, &volumes::image_directory(none, image).join("upper").join(path));
                    }
                    MountSource::Tmpfs(_) => {}
                }
            }
        }
        Ok(())
    })
    .await
}
