//! Merges deep stacks in the background. The first capture after a merge has finished uses it in place of its parts.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use aenv_layer::{Source, WritableLayer};
use aenv_store::{LayerFile, Layers, Shelf};
use aenv_types::LayerId;

use crate::budget::Budget;
use crate::{lock, stacks};

const MAX_DEPTH: usize = 16;
/// The most layers at the bottom of a stack that stay unmerged, because they are shared or large.
const MAX_KEPT: usize = 8;
/// How long after its start a merge is kept although no stack uses it, in case its sandbox resumes.
const SHELF_LIFE: Duration = Duration::from_secs(300);

pub(crate) struct Merge {
    /// The highest of its parts. Which others it takes depends on their sizes, which only its thread may wait for.
    top: LayerId,
    began: Instant,
    result: OnceLock<Option<Merged>>,
    /// A merge is used only once. Its layer is then uploaded, and might be collected before a second user names it.
    is_used: AtomicBool,
}

struct Merged {
    parts: Vec<LayerId>,
    file: Arc<LayerFile>,
}

impl Merged {
    fn place_in(&self, stack: &[Arc<LayerFile>]) -> Option<usize> {
        stack.windows(self.parts.len()).position(|window| window.iter().map(|file| file.id()).eq(&self.parts))
    }
}

impl Merge {
    fn is_for(&self, stack: &[Arc<LayerFile>]) -> bool {
        match self.result.get() {
            Some(Some(merged)) => merged.place_in(stack).is_some(),
            _ => stack.iter().any(|file| *file.id() == self.top),
        }
    }

    fn is_useless(&self) -> bool {
        matches!(self.result.get(), Some(None)) || self.is_used.load(Relaxed)
    }

    /// Returns `stack` with the merged layer in place of its parts, if the merge has finished and is still unused.
    pub(crate) fn apply(&self, stack: &[Arc<LayerFile>]) -> Option<Vec<Arc<LayerFile>>> {
        let merged = self.result.get()?.as_ref()?;
        let place = merged.place_in(stack)?;
        let file = std::slice::from_ref(&merged.file);
        let shorter = [&stack[..place], file, &stack[place + merged.parts.len()..]].concat();
        (!self.is_used.swap(true, Relaxed)).then_some(shorter)
    }
}

pub(crate) struct Compactor {
    layers: Arc<Layers>,
    budget: Arc<Budget>,
    shelf_life: Duration,
    merges: Mutex<Vec<Arc<Merge>>>,
    /// Only one merge runs at a time, since guests need the CPUs and the disk.
    turn: Mutex<()>,
}

impl Compactor {
    pub(crate) fn new(layers: Arc<Layers>, budget: Arc<Budget>) -> Self {
        Self { layers, budget, shelf_life: SHELF_LIFE, merges: Mutex::default(), turn: Mutex::default() }
    }

    /// Finds or starts the merge that will shorten `stack`, if that is too deep. A merge is kept while it is held.
    pub(crate) fn merge_for(self: &Arc<Self>, stack: &[Arc<LayerFile>]) -> Option<Arc<Merge>> {
        self.prune();
        let mut merges = lock(&self.merges);
        let top = stack.last().filter(|_| stack.len() > MAX_DEPTH)?.id().clone();
        if let Some(merge) = merges.iter().find(|merge| merge.is_for(stack)) {
            return Some(merge.clone());
        }
        let files = stack.to_vec();
        let merge = Merge { top, began: Instant::now(), result: OnceLock::new(), is_used: false.into() };
        let merge = Arc::new(merge);
        merges.push(merge.clone());

        let compactor = self.clone();
        let pending = merge.clone();
        std::thread::spawn(move || {
            let result =
                compactor.write(&files).inspect_err(|error| tracing::warn!("a compaction failed: {error}"));
            pending.result.get_or_init(|| result.ok());
        });
        Some(merge)
    }

    /// Prunes periodically, because an idle daemon has no capture or detach that would drop an abandoned merge.
    pub(crate) fn keep_pruning(&self) -> ! {
        loop {
            std::thread::sleep(self.shelf_life / 5);
            self.prune();
        }
    }

    /// Drops the merges that failed or were used, and those that no stack holds and whose shelf life is over.
    pub(crate) fn prune(&self) {
        let is_awaited = |merge: &Merge| merge.began.elapsed() < self.shelf_life;
        lock(&self.merges)
            .retain(|merge| !merge.is_useless() && (Arc::strong_count(merge) > 1 || is_awaited(merge)));
    }

    fn write(&self, stack: &[Arc<LayerFile>]) -> io::Result<Merged> {
        let _turn = lock(&self.turn);
        // A layer has no size until it is opened. A VM that shares an open stack never opens those that are wholly hidden.
        stack.iter().filter(|file| file.size() == 0).try_for_each(|file| file.layer().map(drop))?;
        let parts = &stack[kept(&stack.iter().map(|file| file.size()).collect::<Vec<_>>())..];
        if !self.budget.can_spare(parts.iter().map(|file| file.size()).sum()) {
            return Err(io::Error::other("staging has no room to spare"));
        }
        let layers = parts.iter().map(LayerFile::layer).collect::<io::Result<Vec<_>>>()?;
        let mut merged = WritableLayer::create(&self.budget.passing)?;
        aenv_layer::merge(&layers, &mut merged)?;
        merged.seal(layers.last().map_or(0, aenv_layer::Layer::disk_size))?;
        let id = LayerId::random();
        self.layers.store().put_file(Shelf::Layers, &id, merged.path())?;
        Ok(Merged { parts: stacks::ids(parts), file: self.layers.file(&id, None) })
    }
}

/// How many layers to leave at the bottom: the base snapshot's, and those that are larger than all above them. So a
/// byte is copied again only when the stack above it has doubled.
fn kept(sizes: &[u64]) -> usize {
    (1..MAX_KEPT).find(|index| sizes[*index] <= sizes[index + 1..].iter().sum()).unwrap_or(MAX_KEPT)
}

#[cfg(test)]
mod tests;
