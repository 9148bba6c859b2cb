//! A writable volume, and the layers that it has been sealed to.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aenv_layer::{Layer, Source, Stack, Volume};
use aenv_store::{Id, LayerFile, Shelf, in_parallel};

use crate::compaction::{Compactor, Merge};
use crate::ledger::Progress;
use crate::lock;

const OPENINGS_AT_ONCE: usize = 16;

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

    /// Returns the whole stack, and the size of what it has just gained. Each step counts only once `note` has it.
    pub(crate) fn seal(
        &self,
        compactor: &Arc<Compactor>,
        note: impl Fn(Progress) -> io::Result<()>,
    ) -> io::Result<(Vec<Id>, u64)> {
        let (sealed, below) = (&mut *lock(&self.sealed), self.volume.sealed());
        let ids = |files: &[Arc<LayerFile>]| files.iter().map(|file| file.id().clone()).collect();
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
        if let Some(shorter) = sealed.merge.as_ref().and_then(|merge| merge.apply(&sealed.files)) {
            let lower = stack(shorter.iter().map(|file| (file, 0)))?;
            note(Progress { layers: ids(&shorter), draft: sealed.draft.clone() })?;
            self.volume.rebase(lower);
            sealed.files = shorter;
        }
        sealed.merge = compactor.merge_for(&sealed.files);
        Ok((ids(&sealed.files), added))
    }
}

/// Each file comes with its offset. They are opened together, since each may take several trips to the store.
pub(crate) fn stack<'a>(files: impl Iterator<Item = (&'a Arc<LayerFile>, u64)>) -> io::Result<Arc<Stack>> {
    let mut opened: Vec<(_, _, Option<Layer>)> = files.map(|(file, offset)| (file, offset, None)).collect();
    in_parallel(&mut opened, OPENINGS_AT_ONCE, |(file, _, layer)| file.layer().map(|it| *layer = Some(it)))?;
    let layers = opened.iter().filter_map(|(_, offset, layer)| Some((layer.as_ref()?, *offset)));
    Ok(Arc::new(layers.fold(Stack::default(), |stack, (layer, offset)| stack.with(layer, offset))))
}
