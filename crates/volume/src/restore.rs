//! Restores the volumes of a node that has been lost, from their journals.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind};

use aenv_catalog::{Chunk, Edit, JournalEntry, Volume};
use aenv_sync::blocking;
use aenv_types::{Id, VolumeId};
use futures_util::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;

use crate::content::{object_of, volume_of};
use crate::journal::{self, Part};
use crate::{Error, Result, Volumes, collect};

/// A fact with this prefix and a volume's ID has the ID of its copy. It keeps a copy that was deleted from coming back.
const COPIED: &str = "copied volume ";
const READS_AT_ONCE: usize = 16;

pub struct LostVolume {
    pub id: VolumeId,
    parts: Vec<Id>,
}

pub(crate) async fn of_others(volumes: &Volumes) -> Result<Vec<LostVolume>> {
    let mut known =
        HashSet::<VolumeId>::from_iter(volumes.catalog.all_volumes().await?.into_iter().map(|it| it.id));
    known.extend(originals(volumes).await?);
    let describe = |(id, parts): (String, _)| Some(LostVolume { id: Id::try_from(id).ok()?.into(), parts });
    Ok(collect::journals(volumes)
        .await?
        .into_iter()
        .filter_map(describe)
        .filter(|it| !known.contains(&it.id))
        .collect())
}

pub(crate) async fn originals(volumes: &Volumes) -> Result<Vec<VolumeId>> {
    let names = volumes.catalog.fact_names(COPIED).await?;
    Ok(names
        .iter()
        .filter_map(|name| Some(Id::try_from(name.strip_prefix(COPIED)?.to_owned()).ok()?.into()))
        .collect())
}

pub(crate) async fn copy_of(volumes: &Volumes, original: &VolumeId) -> Result<Option<VolumeId>> {
    let copy = volumes.catalog.fact(&format!("{COPIED}{original}")).await?;
    Ok(copy.and_then(|id| Id::try_from(id).ok()).map(Into::into))
}

pub(crate) async fn forget(volumes: &Volumes, original: &VolumeId) -> Result<()> {
    collect::delete_journal(volumes, original).await?;
    collect::delete_unused(volumes, [original.to_string()].into(), Timestamp::now() + collect::GRACE).await?;
    Ok(volumes.catalog.forget_fact(&format!("{COPIED}{original}"), Timestamp::now()).await?)
}

pub(crate) async fn restore_all(volumes: &Volumes, lost: Vec<LostVolume>) -> Result<u64> {
    let mut replayed = Vec::new();
    for LostVolume { id, parts } in lost {
        match replay(volumes, parts).await? {
            Some(state) => replayed.push((id, state)),
            None => tracing::warn!("the volume {id} is not restored, because its journal is incomplete"),
        }
    }
    // Of two with one name, the one that was changed last keeps it.
    replayed.sort_by_key(|(_, state)| std::cmp::Reverse(state.at));
    let count = replayed.len() as u64;
    for (id, state) in replayed {
        restore(volumes, &id, state).await?;
    }
    Ok(count)
}

/// Returns the last entry, with the edits that make every row. A journal that lacks an entry gives `None`.
async fn replay(volumes: &Volumes, parts: Vec<Id>) -> Result<Option<JournalEntry>> {
    let read = |part: Id| {
        let chunks = volumes.chunks.clone();
        blocking(move || chunks.journal::<Part>(&part))
    };
    let parts: Vec<Option<Part>> =
        stream::iter(parts).map(read).buffer_unordered(READS_AT_ONCE).try_collect().await?;
    let mut entries = BTreeMap::from_iter(
        parts.into_iter().flatten().flat_map(|it| it.entries).map(|it| (it.revision, it)),
    );
    let Some((revision, mut last)) = entries.pop_last().filter(|(_, last)| last.since > 0) else {
        return Ok(None);
    };
    let earlier = entries.split_off(&last.since);
    if !earlier.keys().copied().eq(last.since..revision) {
        return Ok(None);
    }
    let mut rows = BTreeMap::new();
    for edit in earlier.into_values().flat_map(|entry| entry.edits).chain(last.edits) {
        let (key, is_set) = match &edit {
            Edit::Inode(number, row) => (("inode", *number, Vec::new()), row.is_some()),
            Edit::Entry(directory, name, row) => (("entry", *directory, name.clone()), row.is_some()),
            Edit::Chunk(inode, position, row) => {
                (("chunk", *inode, position.to_be_bytes().into()), row.is_some())
            }
        };
        let _ = if is_set { rows.insert(key, edit) } else { rows.remove(&key) };
    }
    last.edits = rows.into_values().collect();
    Ok(Some(last))
}

/// If this is interrupted, the next attempt makes the same objects and rows.
async fn restore(volumes: &Volumes, original: &VolumeId, mut state: JournalEntry) -> Result<()> {
    let parts = ["volume", volumes.catalog.node().as_str(), original.as_str()];
    // An object's ID has room only for a volume's ID of the usual length.
    let derived = Id::derived(&parts.map(str::as_bytes)).as_str()[..Id::RANDOM_DIGITS].to_owned();
    let id = VolumeId::try_from(derived).map_err(io::Error::other)?;
    let mut copies = Vec::new();
    for edit in &mut state.edits {
        if let Edit::Chunk(.., Some(Chunk { object, .. })) = edit {
            let copy = object_of(&id, &object.as_str()[volume_of(object).len()..])?;
            copies.push((std::mem::replace(object, copy.clone()), copy));
        }
    }
    let filesystem = volumes.open(&state.project, &id);
    if filesystem.catalog.volume(id.as_str()).await?.is_none() {
        let chunks = volumes.chunks.clone();
        blocking(move || chunks.copy(copies)).await?;
        let is_taken = filesystem.catalog.volume_named(&state.name).await?.is_some();
        let name = if is_taken { format!("{}-{original}", state.name) } else { state.name };
        let volume =
            Volume { id: id.clone(), name, max_bytes: state.max_bytes, used_bytes: state.used_bytes };
        let mut rows = filesystem.rows();
        if !rows.create(&volume, state.revision).await? {
            return Err(Error::Store(io::Error::new(
                ErrorKind::AlreadyExists,
                format!("the volume {} exists", volume.name),
            )));
        }
        for edit in state.edits {
            rows.edit(edit).await?;
        }
        rows.commit(false).await?;
    }
    if volumes.journals.is_some() {
        journal::checkpoint(&filesystem).await?;
    }
    Ok(volumes.catalog.renew_fact(&format!("{COPIED}{original}"), id.as_str()).await?)
}
