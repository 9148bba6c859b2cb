//! A copy of a volume's rows in the store, for a single node: its catalog is lost with its host, while a cluster's is not.
//!
//! Each transaction leaves an entry in the catalog's outbox, and is acknowledged only once that is in the store. A checkpoint
//! adds entries that set every row, after which the earlier ones can go.

use std::sync::Arc;

use aenv_catalog::JournalEntry;
use aenv_sync::{InUse, blocking};
use aenv_types::{Id, VolumeId};
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;

use crate::change::Change;
use crate::content::{object_of, volume_of};
use crate::{Filesystem, Result};

const ENTRIES_PER_PART: u32 = 100;
const ROWS_PER_ENTRY: u32 = 1000;

/// A volume's entries go to the store in order, and those that wait meanwhile go together.
#[derive(Default)]
pub(crate) struct Journals(InUse<VolumeId, Mutex<()>>);

/// One object. Its ID has its last entry's revision.
#[derive(Serialize, Deserialize)]
pub(crate) struct Part {
    pub(crate) entries: Vec<JournalEntry>,
}

pub(crate) fn last_revision(part: &Id) -> u64 {
    u64::from_str_radix(&part.as_str()[volume_of(part).len()..], 16).unwrap_or(0)
}

/// Returns once all that has been committed is in the store.
pub(crate) async fn flush(filesystem: &Filesystem) -> Result<()> {
    let Some(Journals(turns)) = filesystem.journals.as_deref() else { return Ok(()) };
    let _turn = turns.get_or(filesystem.id.clone(), Arc::default).lock_owned().await;
    let mut rows = filesystem.rows();
    loop {
        let entries = rows.outbox(ENTRIES_PER_PART).await?;
        let (Some(revision), count) = (entries.last().map(|last| last.revision), entries.len()) else {
            return Ok(());
        };
        let width = filesystem.id.as_str().len();
        let (id, chunks) =
            (object_of(&filesystem.id, format!("{revision:0width$x}"))?, filesystem.chunks.clone());
        blocking(move || chunks.put_journal(&id, &Part { entries })).await?;
        rows.clear_outbox(revision).await?;
        if count < ENTRIES_PER_PART as usize {
            return Ok(());
        }
    }
}

/// Returns the revision before which no entry is needed any more. Other changes go on meanwhile.
pub(crate) async fn checkpoint(filesystem: &Filesystem) -> Result<u64> {
    let (mut first, mut last) = (None, None);
    loop {
        let mut change = Change::begin(filesystem).await?;
        let since = *first.get_or_insert(change.revision);
        let edits = change.rows.dump(last.as_ref(), ROWS_PER_ENTRY).await?;
        last = edits.last().cloned();
        if last.is_none() {
            change.rows.set_journal_since(since).await?;
            return change.commit().await.map(|()| since);
        }
        for edit in edits {
            change.rows.edit(edit).await?;
        }
        change.commit().await?;
    }
}
