//! Carries a named volume's files from one sandbox to the next.
//!
//! While containers use a volume, its files are on their sandbox's disk. When the last of them stops, a snapshot of that
//! disk becomes the volume's content, which copies nothing. Another sandbox gets the files copied in when it needs them.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_catalog::ResourceRow;
use aenv_guest_protocol::container::{
    MountSource, STATUS_PATH, Statuses, VOLUME_REMOVE_PATH, VOLUME_UNPACK_PATH, Volume, VolumeFiles,
};
use aenv_machine::{PhaseTimer, export_volume};
use aenv_types::{Id, Keep, SandboxId, TemplateId};
use axum::body::Body;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::guest::Guest;
use super::lookup::{in_sandbox, neighbours};
use super::record::{Container, Record};
use super::resources::{self, Kind, Resource, add_resource};
use crate::{Error, ProjectControl, Result};

/// Starts the names of the snapshots that hold volumes.
pub const SNAPSHOT_PREFIX: &str = "docker-volume/";
/// A start that has not changed its container's status by now has failed.
const START_TIMEOUT: Duration = Duration::from_secs(60);

/// Where a volume's files are. This is stored as JSON, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Files {
    /// A snapshot of the sandbox in which the volume was last used.
    pub(super) saved: Option<TemplateId>,
    /// The sandbox that has those files, or later ones.
    current: Option<SandboxId>,
    /// When a container last claimed the volume, which one, and the revision of its status then.
    claim: Option<(Timestamp, Id, u64)>,
}

/// Makes the volumes that are missing. The guest knows each by its ID, because a name may pass to a new volume.
pub(super) async fn name_by_id(project: &ProjectControl, record: &mut Record) -> Result<()> {
    for mount in &mut record.spec.mounts {
        if let MountSource::Volume { volume, .. } = &mut mount.source
            && record.volumes.contains(&volume.name)
        {
            add_resource(project, Kind::Volume, &volume.name, BTreeMap::new(), false).await?;
            *volume = Volume::shared(resources::row(project, Kind::Volume, &volume.name).await?.record.id);
        }
    }
    Ok(())
}

pub(super) async fn claim_and_load(
    project: &ProjectControl,
    container: &Container,
    guest: &Guest,
) -> Result<()> {
    let sandbox = &container.sandbox.id;
    for name in &container.record.volumes {
        let _turn = project.control.containers.turn(&turn_of(sandbox, name)).await;
        let mut row = claim(project, name, container).await?;
        let files = &mut row.record.files;
        let Some(saved) = files.saved.as_ref().filter(|_| files.current.as_ref() != Some(sandbox)) else {
            continue;
        };
        let snapshot = project.templates.take_into_use(saved.as_str()).await?.snapshot;
        let volume = Volume::shared(&row.record.id);
        let tar =
            export_volume(&project.control.machines, project.records.project(), &snapshot, volume.clone())
                .await?;
        guest.ask::<()>(VOLUME_REMOVE_PATH, &VolumeFiles { volume: volume.clone(), paths: None }).await?;
        guest
            .upload(
                VOLUME_UNPACK_PATH,
                &[("key", &volume.key), ("name", &volume.name)],
                Body::from_stream(tar),
            )
            .await?;
        files.current = Some(sandbox.clone());
        project.records.catalog.update_resource(Kind::Volume.name(), &row, sandbox).await?;
    }
    Ok(())
}

/// Services of one sandbox start and stop at the same time, and must take turns with a volume's record.
fn turn_of(sandbox: &SandboxId, volume: &str) -> Id {
    Id::derived(&[sandbox.as_str().as_bytes(), volume.as_bytes()])
}

/// Makes the sandbox of `user` the holder. A holder keeps the volume while a container runs with it, or is about to.
async fn claim(project: &ProjectControl, name: &str, user: &Container) -> Result<ResourceRow<Resource>> {
    let own = &user.sandbox.id;
    loop {
        let mut row = resources::row(project, Kind::Volume, name).await?;
        if let Some(holder) = row.holder.as_ref().filter(|holder| *holder != own) {
            let is_starting = |other: &Container| {
                row.record.files.claim.as_ref().is_some_and(|(time, id, revision)| {
                    (id, *revision) == (other.id(), other.status.revision)
                        && *time + START_TIMEOUT > Timestamp::now()
                })
            };
            let mut others = in_sandbox(project, holder).await?.into_iter();
            if let Some(other) = others.find(|other| runs_with(other, name) || is_starting(other)) {
                return Err(Error::Conflict(format!(
                    "the volume {name} is in use by the running container {}, which is in another sandbox: stop that \
                     one, or put both on one network",
                    other.name
                )));
            }
        }
        row.record.files.claim = Some((Timestamp::now(), user.id().clone(), user.status.revision));
        if project.records.catalog.update_resource(Kind::Volume.name(), &row, own).await? {
            return Ok(ResourceRow { holder: Some(own.clone()), ..row });
        }
    }
}

fn runs_with(container: &Container, volume: &str) -> bool {
    !container.is_stopped() && container.record.volumes.contains(volume)
}

/// For a container that has stopped, although its record does not say so yet.
pub(super) async fn save(project: &ProjectControl, container: &Container) -> Result<()> {
    let id = &container.sandbox.id;
    let mut captured = None;
    for name in &container.record.volumes {
        let _turn = project.control.containers.turn(&turn_of(id, name)).await;
        let mut row = resources::row(project, Kind::Volume, name).await?;
        if row.holder.as_ref() != Some(id) || is_still_used(project, container, name).await? {
            continue;
        }
        let (sandbox, disk) = match &captured {
            Some(captured) => captured,
            None => captured
                .insert(project.sandboxes.checkpoint(id, Keep::DiskOnly, &mut PhaseTimer::start()).await?),
        };
        // The files exist already, so no quota refuses them.
        let snapshot = project.templates.rescue(disk, sandbox).await?.id;
        project
            .templates
            .move_names(vec![format!("{SNAPSHOT_PREFIX}{}", row.record.id)], Some(snapshot.clone()))
            .await?;
        let old = row.record.files.saved.replace(snapshot);
        row.record.files.current = Some(id.clone());
        let is_saved = project.records.catalog.update_resource(Kind::Volume.name(), &row, id).await?;
        discard(project, if is_saved { old } else { row.record.files.saved }).await?;
    }
    Ok(())
}

/// This asks the guest too, because two containers that stop together would each find the other running in the catalog.
async fn is_still_used(project: &ProjectControl, stopped: &Container, volume: &str) -> Result<bool> {
    let mut others = neighbours(project, stopped).await?;
    others.retain(|other| runs_with(other, volume));
    if others.is_empty() {
        return Ok(false);
    }
    let statuses: Statuses = Guest::resuming(project, stopped).await?.ask(STATUS_PATH, &0).await?;
    Ok(others.iter().any(|other| !statuses.of(&other.record.spec.key).phase.is_stopped()))
}

pub(super) async fn discard(project: &ProjectControl, saved: Option<TemplateId>) -> Result<()> {
    if let Some(saved) = saved
        && let Some(snapshot) = project.templates.look_up(saved.as_str()).await?
    {
        project.templates.remove(snapshot).await?;
    }
    Ok(())
}
