//! A VM's disk or memory: a block device, and the list of the layers that it has been sealed into.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use aenv_layer::{BlockDevice, Source, Stack};
use aenv_store::{LayerFile, Layers, Shelf};
use aenv_types::{Id, LayerId};

use crate::compaction::{Compactor, Merge};
use crate::lock;
use crate::recovery::{StackRecord, writable_file_name};
use crate::stacks::{self, ids};

pub(crate) struct WritableStack {
    device: Arc<BlockDevice>,
    directory: PathBuf,
    layers: Arc<Layers>,
    compactor: Arc<Compactor>,
    sealed: Mutex<Sealed>,
}

struct Sealed {
    /// This includes layers that are wholly hidden: the next manifest names them, so they must stay staged until then.
    files: Vec<Arc<LayerFile>>,
    merge: Option<Arc<Merge>>,
    writable: Id,
}

impl WritableStack {
    /// `lower` is the stack of `files`. The writable layer is in `directory`, or is created there by the first write.
    pub(crate) fn open(
        files: Vec<Arc<LayerFile>>,
        lower: Arc<Stack>,
        size: u64,
        (directory, writable): (&Path, Id),
        layers: &Arc<Layers>,
        compactor: &Arc<Compactor>,
    ) -> io::Result<Self> {
        let device = Arc::new(BlockDevice::open(lower, size, directory.join(writable_file_name(&writable)))?);
        let sealed = Mutex::new(Sealed { merge: compactor.merge_for(&files), files, writable });
        let directory = directory.into();
        Ok(Self { device, directory, layers: layers.clone(), compactor: compactor.clone(), sealed })
    }

    pub(crate) fn device(&self) -> &Arc<BlockDevice> {
        &self.device
    }

    /// The sealed layers, lowest first.
    pub(crate) fn layers(&self) -> Vec<LayerId> {
        ids(&lock(&self.sealed).files)
    }

    /// Seals the writable layer, and applies a finished merge. Returns all sealed layers and the size of the new one.
    /// Each change takes effect only after `record` has stored it, so a crash loses nothing.
    pub(crate) fn seal(
        &self,
        record: impl Fn(StackRecord) -> io::Result<()>,
    ) -> io::Result<(Vec<LayerId>, u64)> {
        let sealed = &mut *lock(&self.sealed);
        let below = self.device.sealed();
        let store = self.layers.store();
        let file = self.layers.file(&LayerId::random(), None);
        let taller = [&sealed.files[..], std::slice::from_ref(&file)].concat();
        let next = Id::random();
        let publish = |path: &Path| {
            store.put_file(Shelf::Layers, file.id(), path)?;
            record(StackRecord { layers: ids(&taller), writable: next.clone() })
                .inspect_err(|_| drop(store.unstage(Shelf::Layers, file.id())))
        };
        let mut added = 0;
        if self.device.seal(self.directory.join(writable_file_name(&next)), publish)?.is_some() {
            sealed.files = taller;
            sealed.writable = next;
            // Read the new layer through the store, which closes the staged file once it is uploaded.
            self.device.rebase(Arc::new(below.with(&file.layer()?, 0)));
            added = file.size();
        }
        if let Some(shorter) = sealed.merge.as_ref().and_then(|merge| merge.apply(&sealed.files))
            // If the shorter stack cannot be opened, the deep one stays: it is open already and reads the same.
            && let Ok(lower) = stacks::open(&stacks::at_start(&shorter))
        {
            record(StackRecord { layers: ids(&shorter), writable: sealed.writable.clone() })?;
            self.device.rebase(lower);
            sealed.files = shorter;
        }
        sealed.merge = self.compactor.merge_for(&sealed.files);
        Ok((ids(&sealed.files), added))
    }
}
