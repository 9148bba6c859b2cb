//! Making containers, and giving them names.

use std::time::Duration;

use aenv_catalog::ContainerQuery;
use aenv_guest_protocol::container::Status;
use aenv_sandbox::{ForkPoint, name_of_fork};
use aenv_types::{COMPOSE_PROJECT_KEY, CONTAINER_KEY, Id, Sandbox, SandboxId, Shape};
use jiff::Timestamp;

use super::events::Event;
use super::groups;
use super::lookup::{Row, in_sandbox, long_id};
use super::record::{Container, Record};
use crate::create::start_here;
use crate::{Created, Error, NewSandbox, ProjectControl, Result, detached};

const MAX_NAME: usize = 255;
/// A create that has not made its sandbox by now has died with its server.
const CREATE_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub struct NewContainer {
    pub id: Id,
    pub name: String,
    /// A service's spec names its image by template, and its named volumes by name.
    pub record: Record,
    /// What it starts, unless it joins a sandbox.
    pub sandbox: NewSandbox,
}

/// The size of a container that asks for none.
pub fn default_size(project: &ProjectControl) -> Shape {
    project.control.container_size
}

/// Starts the container's sandbox on this node, or adds it to its group's. The entry point does not run yet.
pub async fn create(project: &ProjectControl, new: NewContainer) -> Result<Container> {
    let project = project.clone();
    detached(async move {
        let container = if new.record.spec.service.is_some() {
            groups::add(&project, new).await?
        } else {
            add_row(&project, &new, &new.id.clone().into()).await?;
            start_sandbox(&project, &new).await?
        };
        Event::of(&container, "create").announce(&project);
        Ok(container)
    })
    .await
}

pub(super) async fn add_row(project: &ProjectControl, new: &NewContainer, sandbox: &SandboxId) -> Result<()> {
    let NewContainer { id, name, record, .. } = new;
    let status = Status::default();
    claim_name(project, name, || project.records.catalog.add_container((id, sandbox), name, record, &status))
        .await
}

/// The container's row exists already, and a failure removes it.
pub(super) async fn start_sandbox(project: &ProjectControl, new: &NewContainer) -> Result<Container> {
    let mut wanted = new.sandbox.clone();
    if !wanted.metadata.contains_key(COMPOSE_PROJECT_KEY) {
        wanted.metadata.insert(CONTAINER_KEY.into(), new.name.clone());
    }
    match start_here(project.clone(), new.id.clone().into(), wanted, None).await {
        Ok(Created { sandbox, timer, .. }) => {
            project.note_operation("create", &timer);
            Ok(new.clone().created_in(sandbox))
        }
        Err(error) => {
            project.records.catalog.undo_container(&new.id).await.map_err(Error::from).and(Err(error))
        }
    }
}

impl NewContainer {
    pub(super) fn created_in(self, sandbox: Sandbox) -> Container {
        Container { id: self.id, name: self.name, record: self.record, status: Status::default(), sandbox }
    }
}

/// Whether a container that has not been removed has a sandbox, or is about to.
pub(super) async fn is_alive(project: &ProjectControl, row: &Row) -> Result<bool> {
    let is_young = row.record.created_at + CREATE_TIMEOUT > Timestamp::now();
    Ok(row.sandbox.is_some() || (is_young && project.records.catalog.ended(&row.sandbox_id).await?.is_none()))
}

pub async fn rename(project: &ProjectControl, mut container: Container, name: &str) -> Result<()> {
    if name == container.name {
        return Err(Error::Invalid("Renaming a container with the same name as its current name".into()));
    }
    claim_name(project, name, || project.records.catalog.rename_container(container.id(), name)).await?;
    let old_name = std::mem::replace(&mut container.name, name.into());
    if container.sandbox.settings.metadata.get(CONTAINER_KEY) == Some(&old_name) {
        project.sandboxes.set_metadata(&container.sandbox.id, CONTAINER_KEY, name.into()).await?;
    }
    if let Some(service) = &mut container.record.spec.service {
        let names = service.endpoints.iter_mut().flat_map(|endpoint| &mut endpoint.names);
        names.chain([&mut service.name]).filter(|own| **own == old_name).for_each(|own| *own = name.into());
        project.records.catalog.update_container(container.id(), &container.record).await?;
    }
    Event::of(&container, "rename").with("oldName", format!("/{old_name}")).announce(project);
    Ok(())
}

/// `kind` is what the name is for.
pub fn check_name(kind: &str, name: &str) -> Result<()> {
    let is_allowed = |character: char| character.is_ascii_alphanumeric() || "_.-".contains(character);
    if name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(is_allowed)
        && name.len() <= MAX_NAME
    {
        return Ok(());
    }
    Err(Error::Invalid(format!(
        "Invalid {kind} name ({name}), only [a-zA-Z0-9][a-zA-Z0-9_.-] are allowed, and {MAX_NAME} of them at most"
    )))
}

/// `claim` says whether it got the name. A container whose sandbox has ended gives its name up.
async fn claim_name<F: Future<Output = aenv_catalog::Result<bool>>>(
    project: &ProjectControl,
    name: &str,
    claim: impl Fn() -> F,
) -> Result<()> {
    check_name("container", name)?;
    let catalog = &project.records.catalog;
    for _ in 0..3 {
        if claim().await? {
            return Ok(());
        }
        let rows: Vec<Row> = catalog.containers(ContainerQuery::Named(name)).await?;
        let Some(holder) = rows.first() else { continue };
        if is_alive(project, holder).await? {
            return Err(Error::Conflict(format!(
                "Conflict. The container name \"/{name}\" is already in use by container \"{}\". You have to remove (or \
                 rename) that container to be able to reuse that name.",
                long_id(&holder.id)
            )));
        }
        catalog.remove_container(&holder.id, &Record::default()).await?;
    }
    Err(Error::Conflict(format!("other requests keep changing the container named {name}: try again")))
}

/// The containers of a sandbox, as its forks get them.
///
/// Ports, bind mounts, networks and named volumes stay the parent's. A fork has its own copies of those networks and files.
pub(crate) async fn to_fork(
    project: &ProjectControl,
    point: &ForkPoint,
    parent: &SandboxId,
) -> Result<Vec<Container>> {
    let mut containers =
        if point.settings.has_containers { in_sandbox(project, parent).await? } else { Vec::new() };
    for Container { record, status, .. } in &mut containers {
        record.labels.retain(|name, _| !name.starts_with("com.docker.compose."));
        record.groups.clear();
        record.networks.clear();
        record.volumes.clear();
        record.ports.clear();
        record.has_binds = false;
        record.has_ports = false;
        status.revision = 0;
    }
    Ok(containers)
}

pub(crate) async fn add_forks(
    project: &ProjectControl,
    parents: &[Container],
    child: &Sandbox,
) -> Result<()> {
    for (number, Container { name, record, status, .. }) in parents.iter().enumerate() {
        let id = if number == 0 { child.id.clone().into() } else { Id::random() };
        let name = name_of_fork(name, &child.id);
        let record = Record { created_at: child.started_at, ..record.clone() };
        project.records.catalog.add_container((&id, &child.id), &name, &record, status).await?;
        let container = Container { id, name, record, status: status.clone(), sandbox: child.clone() };
        Event::of(&container, "create").announce(project);
    }
    Ok(())
}
