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

/// What readers queue for. Each limit is a semaphore, which exists only while some reader holds it or waits for it.
#[derive(PartialEq, Eq, Hash)]
enum Limit {
    /// One reader fetches a chunk, and the others then find it in the cache.
    Chunk(LayerId, u64),
    Layer(LayerId),
    Store,
    Registry(String),
    AllRegistries,
}

#[derive(Default)]
pub(crate) struct Fetches {
    limits: InUse<Limit, Semaphore>,
    shared: AtomicU64,
}

/// A reader's turn at a chunk of a layer.
type Turn = Arc<[OwnedSemaphorePermit; 2]>;
/// The right to keep a thread waiting for the store or for a registry.
type ThreadPermits = Vec<OwnedSemaphorePermit>;

impl Fetches {
    /// The narrowest limit is acquired first, so a reader that queues holds no permit that other sources need.
    pub(crate) async fn wait_for_turn(&self, miss: &Miss) -> (Turn, ThreadPermits) {
        let limit = |limit, permits| self.limits.get_or(limit, || Arc::new(Semaphore::new(permits)));
        let chunk = limit(Limit::Chunk(miss.layer.clone(), miss.chunk), 1);
        self.shared.fetch_add(u64::from(chunk.available_permits() == 0), Relaxed);
        let layer = limit(Limit::Layer(miss.layer.clone()), MAX_PER_LAYER);
        let turn = [acquire(chunk).await, acquire(layer).await];
        let thread = match miss.registry.clone() {
            None => vec![acquire(limit(Limit::Store, MAX_FROM_STORE)).await],
            Some(name) => vec![
                acquire(limit(Limit::Registry(name), MAX_PER_REGISTRY)).await,
                acquire(limit(Limit::AllRegistries, MAX_FROM_REGISTRIES)).await,
            ],
        };
        (Arc::new(turn), thread)
    }

    /// How often a reader has queued behind another for the same chunk.
    pub(crate) fn shared(&self) -> u64 {
        self.shared.load(Relaxed)
    }
}

async fn acquire(semaphore: Arc<Semaphore>) -> OwnedSemaphorePermit {
    semaphore.acquire_owned().await.expect("it is never closed")
}
