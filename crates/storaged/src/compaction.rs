//! Deep stacks are merged in the background. The next capture that finds a merge done names it in place of its parts.

use std::io;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use aenv_layer::{Source, WritableLayer};
use aenv_store::{LayerFile, Layers, Shelf, Store};
use aenv_types::Id;

use crate::budget::Budget;
use crate::lock;

const DEEPEST: usize = 16;
/// The most that stay as they are, because others share them or because they are large.
const MAX_KEPT: usize = 8;
/// How long a merge waits for a sandbox that has just stopped.
const SHELF_LIFE: Duration = Duration::from_secs(300);

pub(crate) struct Merge {
    parts: Vec<Id>,
    began: Instant,
    result: OnceLock<Option<Arc<LayerFile>>>,
    /// It serves once. After that it goes to the store, where nothing would hold it for a second user.
    is_used: AtomicBool,
}

impl Merge {
    fn place_in(&self, stack: &[Arc<LayerFile>]) -> Option<usize> {
        stack.windows(self.parts.len()).position(|window| window.iter().map(|file| file.id()).eq(&self.parts))
    }

    fn is_spoilt(&self) -> bool {
        matches!(self.result.get(), Some(None)) || self.is_used.load(Relaxed)
    }

    /// `stack` with the result in place of its parts, if that is ready.
    pub(crate) fn apply(&self, stack: &[Arc<LayerFile>]) -> Option<Vec<Arc<LayerFile>>> {
        let (result, place) = (self.result.get()?.clone()?, self.place_in(stack)?);
        let shorter = [&stack[..place], &[result], &stack[place + self.parts.len()..]].concat();
        (!self.is_used.swap(true, Relaxed)).then_some(shorter)
    }
}

pub(crate) struct Compactor {
    pub(crate) store: Store,
    pub(crate) layers: Arc<Layers>,
    pub(crate) budget: Arc<Budget>,
    pub(crate) merges: Mutex<Vec<Arc<Merge>>>,
    /// One at a time, since guests need the CPUs and the disk.
    pub(crate) turn: Mutex<()>,
}

impl Compactor {
    /// The merge that will shorten `stack`, if that is deep. It lasts while it is held.
    pub(crate) fn merge_for(self: &Arc<Self>, stack: &[Arc<LayerFile>]) -> Option<Arc<Merge>> {
        self.prune();
        let mut merges = lock(&self.merges);
        // After a takeover, a stack that has not been read has no sizes yet.
        if stack.len() <= DEEPEST || stack.iter().any(|file| file.size() == 0) {
            return None;
        }
        if let Some(merge) = merges.iter().find(|merge| merge.place_in(stack).is_some()) {
            return Some(merge.clone());
        }
        let parts = stack[kept(&stack.iter().map(|file| file.size()).collect::<Vec<_>>())..].to_vec();
        let ids = parts.iter().map(|file| file.id().clone()).collect();
        let merge = Arc::new(Merge {
            parts: ids,
            began: Instant::now(),
            result: OnceLock::new(),
            is_used: false.into(),
        });
        merges.push(merge.clone());

        let (compactor, pending) = (self.clone(), merge.clone());
        std::thread::spawn(move || {
            let result =
                compactor.write(&parts).inspect_err(|error| tracing::warn!("a compaction failed: {error}"));
            pending.result.get_or_init(|| result.ok());
        });
        Some(merge)
    }

    /// An idle server has no capture and no detach that would drop a merge which nobody came back for.
    pub(crate) fn keep_pruning(&self) -> ! {
        loop {
            std::thread::sleep(SHELF_LIFE / 5);
            self.prune();
        }
    }

    pub(crate) fn prune(&self) {
        let is_awaited = |merge: &Merge| merge.began.elapsed() < SHELF_LIFE;
        lock(&self.merges)
            .retain(|merge| !merge.is_spoilt() && (Arc::strong_count(merge) > 1 || is_awaited(merge)));
    }

    fn write(&self, parts: &[Arc<LayerFile>]) -> io::Result<Arc<LayerFile>> {
        let _turn = lock(&self.turn);
        if !self.budget.can_spare(parts.iter().map(|file| file.size()).sum()) {
            return Err(io::Error::other("staging has no room to spare"));
        }
        let layers = parts.iter().map(LayerFile::layer).collect::<io::Result<Vec<_>>>()?;
        let (mut draft, id) = (WritableLayer::create(&self.budget.passing)?, Id::random());
        aenv_layer::merge(&layers, &mut draft)?;
        draft.seal(layers.last().map_or(0, aenv_layer::Layer::disk_size))?;
        self.store.put_file(Shelf::Layers, &id, draft.path())?;
        Ok(self.layers.file(&id, None))
    }
}

/// How many layers to leave at the bottom: the blank, and those that outweigh all above them. So a byte is copied
/// again only when the stack above it has doubled.
fn kept(sizes: &[u64]) -> usize {
    (1..MAX_KEPT).find(|index| sizes[*index] <= sizes[index + 1..].iter().sum()).unwrap_or(MAX_KEPT)
}
