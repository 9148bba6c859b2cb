//! A writable volume, and the layers that it has been sealed to.

use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_layer::{Layer, Source, Stack, Volume};
use aenv_store::{Id, LayerFile, Shelf, in_parallel};

use crate::compaction::{Compactor, Merge};
use crate::lock;

const OPENINGS_AT_ONCE: usize = 16;

pub(crate) struct Growing {
    pub(crate) volume: Arc<Volume>,
    sealed: Mutex<Sealed>,
}

struct Sealed {
    /// Also those that are wholly hidden: the next manifest names them, so they must stay staged until then.
    files: Vec<Arc<LayerFile>>,
    merge: Option<Arc<Merge>>,
}

impl Growing {
    /// `lower` is the stack of `files`.
    pub(crate) fn new(
        files: Vec<Arc<LayerFile>>,
        lower: Arc<Stack>,
        size: u64,
        drafts: &Path,
        compactor: &Arc<Compactor>,
    ) -> Self {
        let volume = Arc::new(Volume::new(lower, size, drafts));
        Self { volume, sealed: Sealed { merge: compactor.merge_for(&files), files }.into() }
    }

    /// Returns the whole stack, and the size of what it has just gained.
    pub(crate) fn seal(&self, compactor: &Arc<Compactor>) -> io::Result<(Vec<Id>, u64)> {
        let (sealed, below) = (&mut *lock(&self.sealed), self.volume.sealed());
        let (file, mut added) = (compactor.layers.file(&Id::random(), None), 0);
        if self.volume.seal(|path| compactor.store.put_file(Shelf::Layers, file.id(), path))?.is_some() {
            sealed.files.push(file.clone());
            // Onto the store's view of the layer, which lets go of the file once that is uploaded.
            self.volume.rebase(Arc::new(below.with(&file.layer()?, 0)));
            added = file.size();
        }
        if let Some(shorter) = sealed.merge.as_ref().and_then(|merge| merge.apply(&sealed.files)) {
            self.volume.rebase(stack(shorter.iter().map(|file| (file, 0)))?);
            sealed.files = shorter;
        }
        sealed.merge = compactor.merge_for(&sealed.files);
        Ok((sealed.files.iter().map(|file| file.id().clone()).collect(), added))
    }
}

/// Each file comes with its offset. They are opened together, since each may take several trips to the store.
pub(crate) fn stack<'a>(files: impl Iterator<Item = (&'a Arc<LayerFile>, u64)>) -> io::Result<Arc<Stack>> {
    let mut opened: Vec<(_, _, Option<Layer>)> = files.map(|(file, offset)| (file, offset, None)).collect();
    in_parallel(&mut opened, OPENINGS_AT_ONCE, |(file, _, layer)| file.layer().map(|it| *layer = Some(it)))?;
    let layers = opened.iter().filter_map(|(_, offset, layer)| Some((layer.as_ref()?, *offset)));
    Ok(Arc::new(layers.fold(Stack::default(), |stack, (layer, offset)| stack.with(layer, offset))))
}
