//! Carries a named volume's files from one container to the next.
//!
//! While a container runs, the files are on its own disk. When it stops, a snapshot of that disk becomes the volume's
//! content, which copies nothing. Another container gets the files copied in when it starts.

use aenv_guest_protocol::container::{VOLUME_REMOVE_PATH, VOLUME_UNPACK_PATH, Volume, VolumeFiles};
use aenv_machine::{PhaseTimer, export_volume};
use aenv_types::Keep;
use axum::body::Body;

use super::guest::Guest;
use super::record::Container;
use super::resources::{self, Kind, Saved};
use crate::{ProjectControl, Result};

/// Starts the names of the snapshots that hold volumes.
pub const SNAPSHOT_PREFIX: &str = "docker-volume/";

pub(super) async fn claim_and_load(
    project: &ProjectControl,
    container: &Container,
    guest: &Guest,
) -> Result<()> {
    for name in &container.record.volumes {
        let volume = resources::claim(project, Kind::Volume, name, container.id()).await?;
        let Some(saved) = volume.saved.filter(|saved| saved.container != *container.id()) else { continue };
        let snapshot = project.templates.take_into_use(saved.snapshot.as_str()).await?.snapshot;
        let source = Volume { key: saved.key, name: name.clone() };
        let tar =
            export_volume(&project.control.machines, project.records.project(), &snapshot, source).await?;
        let own = container.volume(name);
        guest.ask::<()>(VOLUME_REMOVE_PATH, &VolumeFiles { volume: own.clone(), paths: None }).await?;
        guest
            .upload(VOLUME_UNPACK_PATH, &[("key", &own.key), ("name", name)], Body::from_stream(tar))
            .await?;
    }
    Ok(())
}

pub(super) async fn save(project: &ProjectControl, container: &Container) -> Result<()> {
    let id = container.id();
    let mut captured = None;
    for name in &container.record.volumes {
        let mut row = resources::row(project, Kind::Volume, name).await?;
        if row.holder.as_ref() != Some(id) {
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
        let old = row.record.saved.replace(Saved {
            snapshot,
            container: id.clone(),
            key: container.record.spec.key.clone(),
        });
        let is_saved = project.records.catalog.update_resource(Kind::Volume.name(), &row, id).await?;
        discard(project, if is_saved { old } else { row.record.saved }).await?;
    }
    Ok(())
}

pub(super) async fn discard(project: &ProjectControl, saved: Option<Saved>) -> Result<()> {
    if let Some(saved) = saved
        && let Some(snapshot) = project.templates.look_up(saved.snapshot.as_str()).await?
    {
        project.templates.remove(snapshot).await?;
    }
    Ok(())
}
