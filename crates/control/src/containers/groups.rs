//! Finds the sandbox for a container that is a service, and makes room for it there.
//!
//! The catalog gives each group a sandbox, which holds for as long as a container of the group is in it. On the node that
//! has the sandbox, creates and removals take turns, so the last container's removal cannot end it under a new one.

use std::collections::BTreeSet;
use std::time::Duration;

use aenv_catalog::ContainerQuery;
use aenv_guest_protocol::container::{Phase, Spec};
use aenv_machine::Addition;
use aenv_types::{Egress, Sandbox, SandboxId, Shape};

use super::create::{NewContainer, add_row, default_size, is_alive, start_sandbox};
use super::guest::Guest;
use super::lookup::{Row, in_sandbox, neighbours, whole};
use super::record::Container;
use super::{removal, volumes};
use crate::services::{self, MAX_SERVICES, memory_for_limits, size_for};
use crate::{Error, ProjectControl, Result};

const POLL_INTERVAL: Duration = Duration::from_millis(20);

/// What containers may have in common.
#[derive(Clone, Copy, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum Group {
    Project,
    Network,
    Volume,
}

impl Group {
    pub fn named(self, name: &str) -> String {
        format!("{self} {name}")
    }

    fn has(self, group: &str) -> bool {
        group.starts_with(&self.named(""))
    }
}

/// A group, as the catalog has it.
struct Claim {
    group: String,
    sandbox: Option<SandboxId>,
    /// A container of the group that is in that sandbox. With none, the group is free.
    member: Option<Row>,
}

impl Claim {
    /// A volume can pass from one sandbox to another, so it need not be in the same as a container's other groups.
    fn is_binding(&self) -> bool {
        !Group::Volume.has(&self.group)
    }
}

async fn claims(project: &ProjectControl, groups: &BTreeSet<String>) -> Result<Vec<Claim>> {
    let catalog = &project.records.catalog;
    let mut claims = Vec::new();
    for group in groups {
        let mut claim =
            Claim { group: group.clone(), sandbox: catalog.sandbox_of_group(group).await?, member: None };
        if let Some(sandbox) = &claim.sandbox {
            let rows: Vec<Row> = catalog.containers(ContainerQuery::In(sandbox)).await?;
            let is_member = |row: &Row| {
                row.record.groups.contains(group) && (claim.is_binding() || row.status.phase != Phase::Exited)
            };
            if let Some(row) = rows.into_iter().rfind(is_member)
                && is_alive(project, &row).await?
            {
                claim.member = Some(row);
            }
        }
        claims.push(claim);
    }
    // Compose creates containers in parallel. Whichever loses the project must not have claimed a network by then.
    claims.sort_by_key(|claim| !Group::Project.has(&claim.group));
    Ok(claims)
}

/// The claim that decides where a container goes, unless all of its groups are free.
fn deciding(claims: &[Claim]) -> Result<Option<&Claim>> {
    let held = || claims.iter().filter(|claim| claim.member.is_some());
    let first = held().min_by_key(|claim| !claim.is_binding());
    match first
        .and_then(|first| Some((first, held().find(|it| it.is_binding() && it.sandbox != first.sandbox)?)))
    {
        Some((first, other)) => Err(Error::Conflict(format!(
            "the {} and the {} are in use in two sandboxes, and a container can be in only one: create it before the \
             others, or remove those of one",
            first.group, other.group
        ))),
        None => Ok(first),
    }
}

pub(crate) async fn sandbox_of_groups(
    project: &ProjectControl,
    groups: &BTreeSet<String>,
) -> Result<Option<Sandbox>> {
    Ok(deciding(&claims(project, groups).await?)?.and_then(|claim| claim.member.as_ref()?.sandbox.clone()))
}

pub(super) async fn add(project: &ProjectControl, mut new: NewContainer) -> Result<Container> {
    volumes::name_by_id(project, &mut new.record).await?;
    let images = services::images_of(project, &mut new.record.spec).await?;
    let catalog = &project.records.catalog;
    loop {
        let mut claims = claims(project, &new.record.groups).await?;
        let sandbox = deciding(&claims)?.and_then(|claim| claim.sandbox.clone());
        let id = sandbox.clone().unwrap_or(new.id.clone().into());
        let turn = project.control.containers.group(&id).write_owned().await;
        // The sandbox is woken first, so that no row is left if it turns out to be another node's.
        let mut awake = None;
        if sandbox.is_some() {
            let member = claims.iter_mut().find_map(|it| it.member.take_if(|row| row.sandbox_id == id));
            match wake(project, member.and_then(whole)).await? {
                Some(found) => awake = Some(found),
                None => {
                    drop(turn);
                    tokio::time::sleep(POLL_INTERVAL).await;
                    continue;
                }
            }
        }
        // The row comes before the claims, so that whoever reads a claim finds the group in use.
        add_row(project, &new, &id).await?;
        let mut has_all = true;
        for claim in claims.iter().filter(|claim| claim.member.is_none()) {
            has_all = has_all && catalog.move_group(&claim.group, claim.sandbox.as_ref(), &id).await?;
        }
        if !has_all {
            catalog.undo_container(&new.id).await?;
            continue;
        }
        let container = match awake {
            Some(sandbox) => new.clone().created_in(sandbox),
            None => start_sandbox(project, &new).await?,
        };
        let Err(error) = prepare_sandbox(project, &container, &new, images).await else {
            return Ok(container);
        };
        if sandbox.is_none() {
            removal::end_sandbox(project, &id).await?;
        }
        catalog.undo_container(&new.id).await?;
        return Err(error);
    }
}

/// Returns the sandbox of `member`, unless that has not started yet, or has just ended.
async fn wake(project: &ProjectControl, member: Option<Container>) -> Result<Option<Sandbox>> {
    let Some(member) = member else { return Ok(None) };
    let all = in_sandbox(project, &member.sandbox.id).await?;
    let Some(running) = all.iter().find(|it| !it.is_stopped()).or(all.first()) else { return Ok(None) };
    match Guest::of(project, running).await {
        Err(Error::NotFound(_) | Error::Lost(_)) => Ok(None),
        guest => guest.map(|_| Some(running.sandbox.clone())),
    }
}

async fn prepare_sandbox(
    project: &ProjectControl,
    container: &Container,
    new: &NewContainer,
    images: Vec<Addition>,
) -> Result<()> {
    let Sandbox { id, settings, .. } = &container.sandbox;
    let others = neighbours(project, container).await?;
    if others.len() >= MAX_SERVICES {
        return Err(Error::Invalid(format!(
            "the containers that share a network, a volume or a Compose project are over the limit of {MAX_SERVICES}: \
             remove some, or give them networks of their own"
        )));
    } else if new.sandbox.resources.disk_mib > Some(settings.shape.disk_mib) {
        return Err(Error::Invalid(format!(
            "the container shares a disk of {} MiB with others: give that StorageOpt to the first of them",
            settings.shape.disk_mib
        )));
    }
    // Compose starts its stopped containers again, while those of `docker run` are usually done.
    let may_run = |it: &&Container| {
        it.status.phase != Phase::Exited || it.record.groups.iter().any(|it| Group::Project.has(it))
    };
    let limits =
        Vec::from_iter(others.iter().filter(may_run).chain([container]).map(|it| &it.record.spec.limits));
    let (needed, shape) = (size_for(&limits, default_size(project)), settings.shape);
    let wanted = Shape {
        vcpus: needed.vcpus.max(shape.vcpus),
        memory_mib: needed.memory_mib.max(shape.memory_mib),
        ..shape
    };
    // Growing restarts the VM, which would also cut off a client that has attached to a container before its start.
    if wanted != shape
        && others.iter().all(Container::is_stopped)
        && !removal::has_open_calls(project, id).await
    {
        project.sandboxes.resize(id, wanted, Duration::MAX).await?;
    }
    // The host keeps the sandbox offline too, for as long as none of its services has a way out.
    let is_offline = |it: &Container| !has_way_out(&it.record.spec);
    if settings.egress.has_internet == Some(false) && !is_offline(container) && others.iter().all(is_offline)
    {
        project.sandboxes.set_egress(id, Egress { has_internet: None, ..settings.egress.clone() }).await?;
    }
    for image in images {
        project.sandboxes.join(id, image).await?;
    }
    let Spec { key, program, .. } = &container.record.spec;
    Ok(project.sandboxes.add_service_env(id, [(key.clone(), program.env.clone())].into()).await?)
}

fn has_way_out(spec: &Spec) -> bool {
    spec.service.iter().flat_map(|service| &service.endpoints).any(|endpoint| !endpoint.is_internal)
}

/// Call this before a service starts.
pub(super) async fn check_start(project: &ProjectControl, container: &Container) -> Result<()> {
    let Container { record, sandbox, .. } = container;
    let others = neighbours(project, container).await?;
    let running = others.iter().filter(|other| !other.is_stopped()).chain([container]);
    let needed = memory_for_limits(running.map(|it| &it.record.spec.limits));
    let size = project.sandboxes.get(&sandbox.id).await?.settings.shape.memory_mib;
    if needed > size && record.spec.limits.memory_bytes.is_some() {
        return Err(Error::Conflict(format!(
            "with this container, those that share its sandbox need {needed} MiB, and that has {size} and cannot grow \
             while they run: create all of them before you start any, or raise the server's --container-memory"
        )));
    }
    // The snapshot may be from before its image joined.
    if let (Some(_), Some(template)) = (&sandbox.rolled_back, &record.template)
        && project.templates.look_up_usable(template.as_str()).await?.is_some()
    {
        project.sandboxes.join(&sandbox.id, services::image(project, template.as_str()).await?).await?;
    }
    Ok(())
}
