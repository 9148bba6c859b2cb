//! Limits concurrent fetches, so that a stalled source holds up only the reads that need that source.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use aenv_store::Miss;
use aenv_sync::InUse;
use aenv_types::LayerId;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(crate) const MAX_PER_LAYER: usize = 32;
const MAX_FROM_STORE: usize = 256;
const MAX_PER_REGISTRY: usize = 64;
/// Users name registries, so there may be any number of them.
const MAX_FROM_REGISTRIES: usize = 512;
pub(crate) const MAX_FETCHES: usize = MAX_FROM_STORE + MAX_FROM_REGISTRIES;

pub(crate) struct Fetches {
    layers: InUse<LayerId, LayerQueue>,
    store: Arc<Semaphore>,
    each_registry: InUse<String, Semaphore>,
    all_registries: Arc<Semaphore>,
    shared: AtomicU64,
}

struct LayerQueue {
    /// One reader fetches a chunk, and the others then find it in the cache.
    chunks: InUse<u64, Semaphore>,
    readers: Arc<Semaphore>,
}

/// A reader's turn at a chunk of a layer.
pub(crate) struct Turn {
    _queue: Arc<LayerQueue>,
    _permits: [OwnedSemaphorePermit; 2],
}

/// The right to keep a thread waiting for the store or for a registry.
pub(crate) type ThreadPermits = Vec<OwnedSemaphorePermit>;

impl Default for Fetches {
    fn default() -> Self {
        Self {
            layers: InUse::default(),
            store: semaphore(MAX_FROM_STORE),
            each_registry: InUse::default(),
            all_registries: semaphore(MAX_FROM_REGISTRIES),
            shared: AtomicU64::new(0),
        }
    }
}

impl Fetches {
    /// The narrowest limit is acquired first, so a reader that queues holds no permit that other sources need.
    pub(crate) async fn wait_for_turn(&self, miss: &Miss) -> (Arc<Turn>, ThreadPermits) {
        let queue = self.layers.get_or(miss.layer.clone(), || {
            Arc::new(LayerQueue { chunks: InUse::default(), readers: semaphore(MAX_PER_LAYER) })
        });
        let chunk = queue.chunks.get_or(miss.chunk, || semaphore(1));
        self.shared.fetch_add(u64::from(chunk.available_permits() == 0), Relaxed);
        let turn = [acquire(&chunk).await, acquire(&queue.readers).await];
        let thread = match &miss.registry {
            None => vec![acquire(&self.store).await],
            Some(name) => {
                let registry = self.each_registry.get_or(name.clone(), || semaphore(MAX_PER_REGISTRY));
                vec![acquire(&registry).await, acquire(&self.all_registries).await]
            }
        };
        (Arc::new(Turn { _queue: queue, _permits: turn }), thread)
    }

    /// How often a reader has queued behind another for the same chunk.
    pub(crate) fn shared(&self) -> u64 {
        self.shared.load(Relaxed)
    }
}

fn semaphore(permits: usize) -> Arc<Semaphore> {
    Arc::new(Semaphore::new(permits))
}

async fn acquire(semaphore: &Arc<Semaphore>) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_owned().await.expect("it is never closed")
}
