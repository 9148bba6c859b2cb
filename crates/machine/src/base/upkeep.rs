//! Keeps base snapshots in the store for as long as they are needed, and no longer.
//!
//! Until a VM is captured, no manifest names the base snapshot that it started from. So the node puts a hold on the
//! layers under its VMs, whichever process started them. Only then does it end the GC roots that it has given up.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_store::Store;
use aenv_sync::{blocking, lock};
use aenv_types::{Id, LayerId, NodeId};
use anyhow::Result;

use super::slots::{Kind, Slots};
use super::stored::{BaseSnapshot, RENEWAL_INTERVAL};
use crate::inventory::Inventory;

pub(super) struct Upkeep {
    node: NodeId,
    store: Store,
    inventory: Arc<Inventory>,
    /// The base snapshots that were given up, and whose GC roots are still to be ended.
    evicted: Vec<(Kind, BaseSnapshot)>,
    /// The layers in the node's hold, and when that was written.
    held: Option<(BTreeSet<LayerId>, Instant)>,
}

impl Upkeep {
    pub(super) fn new(node: NodeId, store: Store, inventory: Arc<Inventory>) -> Self {
        Self { node, store, inventory, evicted: Vec::new(), held: None }
    }

    pub(super) async fn run(&mut self, slots: &Mutex<Slots>, max_idle: Duration) -> Result<()> {
        let mut unrooted = self.layers_under_vms().await?;
        self.evicted.extend(lock(slots).evict(max_idle, &unrooted));
        let kept: Vec<_> = lock(slots).ready().collect();
        let memories = kept.iter().flat_map(|(_, base)| &base.snapshot.memory);
        // The storage daemon of release 0.1.0 refuses this, and keeps all memories until it stops.
        let _ =
            self.inventory.storage().keep_only_memories(memories.map(|it| it.layers.clone()).collect()).await;

        for (kind, base) in kept {
            base.layers().for_each(|layer| _ = unrooted.remove(layer));
            // A renewal that waits in staging protects nothing.
            if base.is_due_for_renewal() && self.store.upload_error().is_none() {
                let renewed = base.renew(&self.store)?;
                lock(slots).fill(kind, Ok(renewed));
            }
        }
        let fresh = self.held.as_ref().filter(|(_, since)| since.elapsed() <= RENEWAL_INTERVAL);
        if fresh.is_none_or(|(held, _)| *held != unrooted) {
            let (store, node) = (self.store.clone(), self.node.clone());
            let layers = unrooted.iter().cloned().map(Id::from).collect();
            // A write that fails may still land.
            self.held = None;
            blocking(move || store.hold(&node, layers)).await?;
            self.held = Some((unrooted, Instant::now()));
        }
        let slots = lock(slots);
        // A base snapshot that is wanted again may have been found by its GC root, which must then stay.
        let mut unwanted = self.evicted.drain(..).filter(|(kind, _)| !slots.has(*kind));
        Ok(unwanted.try_for_each(|(_, base)| base.end(&self.store))?)
    }

    /// The lowest layers of every VM's memory and disk, and its kernel's modules. All three came from base snapshots.
    async fn layers_under_vms(&self) -> Result<BTreeSet<LayerId>> {
        let mut in_use = BTreeSet::new();
        for (vm, layers) in self.inventory.storage().attached().await? {
            in_use.extend(layers.disk.into_iter().next());
            in_use.extend(layers.memory.into_iter().next());
            // A VM that is still starting has no origin yet. The grace period keeps its base snapshot.
            in_use.extend(self.inventory.modules(&vm).map(|layer| layer.id));
        }
        Ok(in_use)
    }
}
