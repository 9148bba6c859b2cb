//! Making containers, and giving them names.

use std::time::Duration;

use aenv_catalog::ContainerQuery;
use aenv_guest_protocol::container::Status;
use aenv_types::{CONTAINER_KEY, Sandbox, SandboxId, Shape};
use jiff::Timestamp;

use super::events::Event;
use super::lookup::{Row, long_id, row_of};
use super::record::{Container, Record};
use crate::create::start_here;
use crate::{Error, NewSandbox, ProjectControl, Result, detached};

const MAX_NAME: usize = 255;
/// A create that has not made its sandbox by now has died with its server.
const CREATE_TIMEOUT: Duration = Duration::from_secs(900);

pub struct NewContainer {
    pub id: SandboxId,
    pub name: String,
    pub record: Record,
    pub sandbox: NewSandbox,
}

/// The size of a container that asks for none.
pub fn default_size(project: &ProjectControl) -> Shape {
    project.control.container_size
}

/// Starts the container's sandbox on this node. The entry point does not run yet.
pub async fn create(project: &ProjectControl, new: NewContainer) -> Result<Container> {
    let NewContainer { id, name, record, sandbox: mut wanted } = new;
    let project = project.clone();
    detached(async move {
        let catalog = &project.records.catalog;
        let status = Status::default();
        claim_name(&project, &name, || catalog.add_container(&id, &name, &record, &status)).await?;
        wanted.metadata.insert(CONTAINER_KEY.into(), name.clone());
        match start_here(project.clone(), id.clone(), wanted).await {
            Ok((sandbox, timer)) => {
                project.control.timings.record("create", &timer);
                let container = Container { name, record, status, sandbox };
                Event::of(&container, "create").announce(&project);
                Ok(container)
            }
            Err(error) => {
                catalog.remove_container(&id, &Record::default()).await.map_err(Error::from).and(Err(error))
            }
        }
    })
    .await
}

pub async fn rename(project: &ProjectControl, container: Container, name: &str) -> Result<()> {
    if name == container.name {
        return Err(Error::Invalid("Renaming a container with the same name as its current name".into()));
    }
    claim_name(project, name, || project.records.catalog.rename_container(container.id(), name)).await?;
    project.sandboxes.set_metadata(container.id(), CONTAINER_KEY, name.into()).await?;
    let old_name = format!("/{}", container.name);
    Event::of(&Container { name: name.into(), ..container }, "rename")
        .with("oldName", old_name)
        .announce(project);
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
        let is_young = holder.record.created_at + CREATE_TIMEOUT > Timestamp::now();
        if holder.sandbox.is_some() || (is_young && catalog.ended(&holder.id).await?.is_none()) {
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

/// The record and the status that the forks of a sandbox get, if it is a container.
///
/// Ports, bind mounts, networks and named volumes stay the parent's. A fork has its own copies of the files in them.
pub(crate) async fn to_fork(
    project: &ProjectControl,
    parent: &SandboxId,
) -> Result<Option<(Record, Status)>> {
    let Some(Row { mut record, status, .. }) = row_of(project, parent).await? else { return Ok(None) };
    record.labels.retain(|name, _| !name.starts_with("com.docker.compose."));
    record.networks.clear();
    record.volumes.clear();
    record.ports.clear();
    record.has_binds = false;
    record.has_ports = false;
    Ok(Some((record, Status { revision: 0, ..status })))
}

pub(crate) async fn add_fork(
    project: &ProjectControl,
    (record, status): &(Record, Status),
    child: &Sandbox,
) -> Result<()> {
    let name = child.settings.metadata.get(CONTAINER_KEY).map_or(child.id.as_str(), String::as_str);
    let record = Record { created_at: child.started_at, ..record.clone() };
    project.records.catalog.add_container(&child.id, name, &record, status).await?;
    let container = Container { name: name.into(), record, status: status.clone(), sandbox: child.clone() };
    Event::of(&container, "create").announce(project);
    Ok(())
}
