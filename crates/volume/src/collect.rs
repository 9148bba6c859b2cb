//! Deletes the objects that no file has: those of deleted volumes, those that crashes have left, and old parts of journals.

use std::collections::{HashMap, HashSet};
use std::io;
use std::time::Duration;

use aenv_catalog::KnownVolume;
use aenv_sync::blocking;
use aenv_types::{Id, VolumeId};
use jiff::Timestamp;
use tokio::runtime::Handle;

use crate::change::ENTRY_BYTES;
use crate::content::volume_of;
use crate::journal::{self, last_revision};
use crate::paths::drop_upload;
use crate::{Result, Volumes};

/// No write takes this long from its upload to its transaction, whatever grace a collection is asked for.
pub(crate) const GRACE: Duration = Duration::from_secs(3600);
const BATCH: usize = 500;
/// A journal gets a checkpoint once it has this many parts, and one more for each hundred names that its volume may have.
const MAX_PARTS: u64 = 100;

/// Only objects and uploads from before `horizon` go.
pub(crate) async fn collect(volumes: &Volumes, horizon: Timestamp) -> Result<()> {
    let known = volumes.catalog.all_volumes().await?;
    if known.is_empty() {
        return Ok(());
    }
    for (project, volume, number) in volumes.catalog.abandoned_uploads(horizon).await? {
        drop_upload(&volumes.open(&project, &volume), number).await?;
    }
    let mut journals = journals(volumes).await?;
    for volume in &known {
        shorten_journal(volumes, volume, journals.remove(volume.id.as_str()).unwrap_or_default()).await?;
        if volume.deleted_at.is_some() {
            purge_rows(volumes, &volume.id).await?;
        }
    }
    delete_unused(volumes, known.iter().map(|volume| volume.id.to_string()).collect(), horizon).await?;
    for KnownVolume { id, deleted_at, .. } in &known {
        if deleted_at.is_some_and(|time| time + GRACE < horizon) {
            volumes.catalog.forget_volume(id).await?;
        }
    }
    Ok(())
}

/// For a volume that has been deleted. Its journal goes first, so that nothing restores half of it.
pub(crate) async fn purge(volumes: &Volumes, id: &VolumeId) -> Result<()> {
    if volumes.journals.is_some() {
        delete_journal(volumes, id).await?;
    }
    purge_rows(volumes, id).await
}

pub(crate) async fn delete_journal(volumes: &Volumes, id: &VolumeId) -> Result<()> {
    delete_parts(volumes, journals(volumes).await?.remove(id.as_str()).unwrap_or_default()).await
}

async fn purge_rows(volumes: &Volumes, id: &VolumeId) -> Result<()> {
    while let Some(objects) = volumes.catalog.purge_volume(id).await? {
        let chunks = volumes.chunks.clone();
        blocking(move || chunks.delete(objects)).await?;
    }
    Ok(())
}

/// The parts of each volume's journal.
pub(crate) async fn journals(volumes: &Volumes) -> Result<HashMap<String, Vec<Id>>> {
    let (chunks, mut by_volume) = (volumes.chunks.clone(), HashMap::<_, Vec<_>>::new());
    for part in blocking(move || chunks.journal_ids()).await? {
        by_volume.entry(volume_of(&part).to_owned()).or_default().push(part);
    }
    Ok(by_volume)
}

async fn shorten_journal(volumes: &Volumes, volume: &KnownVolume, mut parts: Vec<Id>) -> Result<()> {
    let filesystem = volumes.open(&volume.project, &volume.id);
    let max_parts = MAX_PARTS + volume.used_bytes / ENTRY_BYTES.unsigned_abs() / 100;
    // A volume that has moved into a cluster needs its journal no more.
    let since = if volume.deleted_at.is_some() || volumes.journals.is_none() {
        u64::MAX
    } else if volume.journal_since == 0 || parts.len() as u64 > max_parts {
        journal::checkpoint(&filesystem).await?
    } else {
        journal::flush(&filesystem).await.map(|()| volume.journal_since)?
    };
    parts.retain(|part| last_revision(part) < since);
    delete_parts(volumes, parts).await
}

async fn delete_parts(volumes: &Volumes, parts: Vec<Id>) -> Result<()> {
    let chunks = volumes.chunks.clone();
    Ok(blocking(move || chunks.delete_journals(parts)).await?)
}

/// Deletes the chunks of the volumes `ids` that this catalog does not name.
pub(crate) async fn delete_unused(volumes: &Volumes, ids: HashSet<String>, horizon: Timestamp) -> Result<()> {
    let (Volumes { catalog, chunks, .. }, runtime) = (volumes.clone(), Handle::current());
    blocking(move || {
        let is_theirs =
            |object: &io::Result<Id>| object.as_ref().map_or(true, |it| ids.contains(volume_of(it)));
        let mut objects = chunks.written_before(horizon.into()).filter(is_theirs).fuse();
        loop {
            let mut batch = objects.by_ref().take(BATCH).collect::<io::Result<Vec<Id>>>()?;
            if batch.is_empty() {
                return Ok(());
            }
            let used = runtime.block_on(catalog.used_chunks(&batch))?;
            batch.retain(|object| !used.contains(object));
            chunks.delete(batch)?;
        }
    })
    .await
}
