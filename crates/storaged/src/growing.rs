//! A writable volume, and the layers that it has been sealed to.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aenv_layer::{Source, Stack, Volume};
use aenv_store::{LayerFile, Shelf};
use aenv_types::Id;

use crate::compaction::{Compactor, Merge};
use crate::ledger::Progress;
use crate::{lock, stacks};

pub(crate) struct Growing {
    pub(crate) volume: Arc<Volume>,
    drafts: PathBuf,
    sealed: Mutex<Sealed>,
}

struct Sealed {
    /// Also those that are wholly hidden: the next manifest names them, so they must stay staged until then.
    files: Vec<Arc<LayerFile>>,
    merge: Option<Arc<Merge>>,
    draft: Id,
}

/// Its journal has the same stem.
pub(crate) fn draft_name(draft: &Id) -> String {
    format!("draft-{draft}")
}

impl Growing {
    /// `lower` is the stack of `files`. The `draft` is in the directory `drafts`, if it exists yet.
    pub(crate) fn open(
        files: Vec<Arc<LayerFile>>,
        lower: Arc<Stack>,
        size: u64,
        (drafts, draft): (&Path, Id),
        compactor: &Arc<Compactor>,
    ) -> io::Result<Self> {
        let volume = Arc::new(Volume::open(lower, size, drafts.join(draft_name(&draft)))?);
        let sealed = Sealed { merge: compactor.merge_for(&files), files, draft };
        Ok(Self { volume, drafts: drafts.into(), sealed: sealed.into() })
    }

    /// The whole stack.
    pub(crate) fn layers(&self) -> Vec<Id> {
        ids(&lock(&self.sealed).files)
    }

    /// Returns the whole stack, and the size of what it has just gained. Each step counts only once `note` has it.
    pub(crate) fn seal(
        &self,
        compactor: &Arc<Compactor>,
        note: impl Fn(Progress) -> io::Result<()>,
    ) -> io::Result<(Vec<Id>, u64)> {
        let (sealed, below) = (&mut *lock(&self.sealed), self.volume.sealed());
        let (file, next, mut added) = (compactor.layers.file(&Id::random(), None), Id::random(), 0);
        let taller = [&sealed.files[..], std::slice::from_ref(&file)].concat();
        let publish = |path: &Path| {
            compactor.store.put_file(Shelf::Layers, file.id(), path)?;
            note(Progress { layers: ids(&taller), draft: next.clone() })
                .inspect_err(|_| drop(compactor.store.unstage(Shelf::Layers, file.id())))
        };
        if self.volume.seal(self.drafts.join(draft_name(&next)), publish)?.is_some() {
            (sealed.files, sealed.draft) = (taller, next);
            // Onto the store's view of the layer, which lets go of the file once that is uploaded.
            self.volume.rebase(Arc::new(below.with(&file.layer()?, 0)));
            added = file.size();
        }
        if let Some(shorter) = sealed.merge.as_ref().and_then(|merge| merge.apply(&sealed.files))
            // The deep stack does as well, and needs no store.
            && let Ok(lower) = stacks::open(&stacks::at_start(&shorter))
        {
            note(Progress { layers: ids(&shorter), draft: sealed.draft.clone() })?;
            self.volume.rebase(lower);
            sealed.files = shorter;
        }
        sealed.merge = compactor.merge_for(&sealed.files);
        Ok((ids(&sealed.files), added))
    }
}

fn ids(files: &[Arc<LayerFile>]) -> Vec<Id> {
    files.iter().map(|file| file.id().clone()).collect()
}
