//! Finding containers by name or ID.

use aenv_catalog::{ContainerQuery, ContainerRow};
use aenv_guest_protocol::container::Status;
use aenv_types::{Id, Reason, SandboxId};

use super::record::{Container, Record};
use crate::{Error, ProjectControl, Result};

pub(crate) type Row = ContainerRow<Record, Status>;

/// Docker's clients expect 64 digits. These start with the ID itself, so the first 12 of them serve for both.
pub fn long_id(id: &Id) -> String {
    let padding = Id::derived(&[id.as_str().as_bytes()]);
    format!("{id}{padding}").chars().take(64).collect()
}

/// `name` may also be an ID, or the start of one.
pub async fn find(project: &ProjectControl, name: &str) -> Result<Container> {
    let row = find_row(project, name).await?;
    let sandbox = row.sandbox_id.clone();
    match whole(row) {
        Some(container) => Ok(container),
        None => Err(why_gone(project, &sandbox, name).await),
    }
}

/// Returns `None` if the container is removed, or has no sandbox.
pub(super) fn whole(Row { id, name, record, status, sandbox, .. }: Row) -> Option<Container> {
    Some(Container { id, name: name?, record, status, sandbox: sandbox? })
}

/// Oldest first.
pub async fn in_sandbox(project: &ProjectControl, id: &SandboxId) -> Result<Vec<Container>> {
    Ok(project
        .records
        .catalog
        .containers(ContainerQuery::In(id))
        .await?
        .into_iter()
        .filter_map(whole)
        .collect())
}

/// The other containers of the same sandbox.
pub(super) async fn neighbours(project: &ProjectControl, container: &Container) -> Result<Vec<Container>> {
    let mut all =
        if container.is_service() { in_sandbox(project, &container.sandbox.id).await? } else { Vec::new() };
    all.retain(|other| other.id != container.id);
    Ok(all)
}

/// Newest first.
pub async fn list(project: &ProjectControl) -> Result<Vec<Container>> {
    Ok(project.records.catalog.containers(ContainerQuery::All).await?.into_iter().filter_map(whole).collect())
}

/// Unlike [`find`], this also finds a container whose sandbox has ended.
pub(crate) async fn find_row(project: &ProjectControl, name: &str) -> Result<Row> {
    let catalog = &project.records.catalog;
    let is_hex = !name.is_empty() && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let by_id = async || -> Result<Vec<Row>> {
        let mut rows: Vec<Row> =
            catalog.containers(ContainerQuery::Prefix(&name[..name.len().min(Id::RANDOM_DIGITS)])).await?;
        rows.retain(|row| row.name.is_some() && long_id(&row.id).starts_with(name));
        Ok(rows)
    };
    // Clients nearly always give the whole ID.
    if is_hex
        && name.len() == 64
        && let Some(row) = by_id().await?.pop()
    {
        return Ok(row);
    }
    let mut rows = catalog.containers(ContainerQuery::Named(name.trim_start_matches('/'))).await?;
    if rows.is_empty() && is_hex {
        rows = by_id().await?;
    }
    if rows.len() > 1 {
        return Err(Error::Invalid(format!("multiple IDs found with provided prefix: {name}")));
    }
    rows.pop().ok_or_else(|| no_such_container(name))
}

/// This finds a container even after it has been removed.
pub(super) async fn row_of(project: &ProjectControl, id: &Id) -> Result<Option<Row>> {
    Ok(project.records.catalog.containers(ContainerQuery::Prefix(id.as_str())).await?.pop())
}

/// A failure of the platform must never pass for the container's own end.
pub(super) async fn why_gone(project: &ProjectControl, id: &SandboxId, name: &str) -> Error {
    match project.records.ended_sandbox(id).await.map(|ended| ended.map(|ended| ended.termination.reason)) {
        Ok(None | Some(Reason::Killed | Reason::Timeout)) => no_such_container(name),
        Ok(Some(reason)) => Error::Lost(format!(
            "the container {name} has no result, because {}: remove it, and run its work again",
            aenv_sandbox::Error::Ended(id.clone(), reason)
        )),
        Err(error) => error,
    }
}

fn no_such_container(name: &str) -> Error {
    Error::NotFound(format!("No such container: {name}"))
}
