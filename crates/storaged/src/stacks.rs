//! Opening layers as a stack, which reads their indexes and so may need the store or a registry.

use std::io;
use std::sync::{Arc, OnceLock};

use aenv_layer::{Layer, Reach, Source, Stack};
use aenv_store::{LayerFile, in_parallel};
use aenv_types::LayerId;

const OPENINGS_AT_ONCE: usize = 16;

/// Layers, lowest first, each with its offset.
pub(crate) type Placed = Vec<(Arc<LayerFile>, u64)>;

pub(crate) fn ids(files: &[Arc<LayerFile>]) -> Vec<LayerId> {
    files.iter().map(|file| file.id().clone()).collect()
}

pub(crate) fn at_start(files: &[Arc<LayerFile>]) -> Placed {
    files.iter().map(|file| (file.clone(), 0)).collect()
}

/// Opens the layers in parallel, since each may take several round trips to the store.
pub(crate) fn open_layers(files: &[Arc<LayerFile>]) -> io::Result<Vec<Layer>> {
    let mut layers: Vec<Option<Layer>> = files.iter().map(|_| None).collect();
    in_parallel(files.iter().zip(&mut layers), OPENINGS_AT_ONCE, |(file, layer)| {
        file.layer().map(|opened| *layer = Some(opened))
    })?;
    Ok(layers.into_iter().flatten().collect())
}

pub(crate) fn open(placed: &Placed) -> io::Result<Arc<Stack>> {
    let (files, offsets): (Vec<_>, Vec<u64>) = placed.iter().cloned().unzip();
    let layers = open_layers(&files)?.into_iter().zip(offsets);
    Ok(Arc::new(layers.fold(Stack::default(), |stack, (layer, offset)| stack.with(&layer, offset))))
}

/// Opens a stack that a guest is about to start from, and starts prefetching its layers.
pub(crate) fn open_and_warm(placed: &Placed) -> io::Result<Arc<Stack>> {
    open(placed).inspect(|_| placed.iter().for_each(|(file, _)| file.warm()))
}

/// Returns a stack that opens on its first read, so a takeover needs no store and an outage blocks only VMs that read.
pub(crate) fn deferred(placed: Placed) -> Arc<Stack> {
    Arc::new(Stack::over(Arc::new(Deferred { placed, opened: OnceLock::new() })))
}

struct Deferred {
    placed: Placed,
    opened: OnceLock<Arc<Stack>>,
}

impl Source for Deferred {
    fn size(&self) -> u64 {
        self.opened.get().map_or(0, |stack| stack.size())
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let stack = match (self.opened.get(), self.placed.last()) {
            (Some(stack), _) => stack,
            (None, Some((top, _))) if reach == Reach::Local => return Err(top.miss_at(0).into()),
            (None, _) => {
                let stack = open(&self.placed)?;
                self.opened.get_or_init(|| stack)
            }
        };
        stack.read_within(reach, buffer, offset)
    }
}
