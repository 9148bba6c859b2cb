//! Keeping blanks in the store for as long as they are needed, and no longer.
//!
//! A blank's root lapses unless its node renews it, so those of a dead node or an earlier release go by themselves.
//! Until a VM is captured no manifest names the blank that it started from. So the node also holds the layers under its
//! VMs, whichever process started them, and only then ends the root of a blank that it has given up.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use aenv_sync::{blocking, lock};
use aenv_types::{BaseSnapshotRoot, GcRoot, Holder, Id};
use anyhow::Result;

use super::slots::{Blank, Kind};
use crate::Node;

const INTERVAL: Duration = Duration::from_secs(60);
const DAY: Duration = Duration::from_secs(24 * 3600);
const MAX_IDLE: Duration = DAY;
/// Of a root that is not renewed.
const LIFETIME: Duration = DAY.saturating_mul(7);

#[derive(Default)]
pub(super) struct Upkeep {
    /// Blanks that were given up, and whose roots are still to be ended.
    evicted: Vec<(Kind, Blank)>,
    /// What the node's hold has, and when that was written.
    held: Option<(BTreeSet<Id>, Instant)>,
}

impl Blank {
    fn as_root(&self) -> GcRoot {
        GcRoot { manifests: vec![self.manifest.clone()], holder: Holder::BaseSnapshot }
    }

    pub(super) fn is_due_for_renewal(&self) -> bool {
        self.until < SystemTime::now() + LIFETIME - DAY
    }
}

impl Node {
    /// Gives up the blanks that have had no use for `max_idle`, and those past the limit, for a collection to delete.
    pub async fn trim_blanks(&self, max_idle: Duration) -> Result<()> {
        let mut upkeep = self.blanks.upkeep.lock().await;
        let mut unrooted = self.layers_under_vms().await?;
        let kept: Vec<_> = {
            let mut slots = lock(&self.blanks.slots);
            upkeep.evicted.extend(slots.evict(max_idle, &unrooted));
            slots.blanks().collect()
        };
        let memories = kept.iter().flat_map(|(_, blank)| &blank.snapshot.memory);
        // A volume server of an earlier release refuses this, and keeps them until it stops.
        let _ = self.volumes.keep_only_memories(memories.map(|it| it.layers.clone()).collect()).await;

        for (kind, blank) in kept {
            blank.layers().for_each(|layer| _ = unrooted.remove(layer));
            // A renewal that waits in staging protects nothing.
            if blank.is_due_for_renewal() && self.store.trouble().is_none() {
                let renewed = self.renew_blank(blank)?;
                lock(&self.blanks.slots).fill(kind, Ok(renewed));
            }
        }
        if upkeep.held.as_ref().is_none_or(|(held, since)| *held != unrooted || since.elapsed() > DAY) {
            let (store, holder, layers) = (self.store.clone(), self.id.clone(), unrooted.clone());
            // A write that fails may still land.
            upkeep.held = None;
            blocking(move || store.hold(&holder, layers)).await?;
            upkeep.held = Some((unrooted, Instant::now()));
        }
        let slots = lock(&self.blanks.slots);
        // One that is wanted again may have been found by its root.
        for (_, blank) in upkeep.evicted.drain(..).filter(|(kind, _)| !slots.has(*kind)) {
            self.store.put_root(&blank.root, &blank.as_root().ended())?;
        }
        Ok(())
    }

    pub(crate) async fn keep_trimming_blanks(self: Arc<Self>) {
        loop {
            let _ = tokio::time::timeout(INTERVAL, self.blanks.overfull.notified()).await;
            if let Err(error) = self.trim_blanks(MAX_IDLE).await {
                tracing::warn!("cannot look after the blanks in the store yet: {error:#}");
            }
        }
    }

    /// Stages its root, with a full lifetime.
    pub(super) fn renew_blank(&self, blank: Blank) -> Result<Blank> {
        let until = SystemTime::now() + LIFETIME;
        self.store.put_base_snapshot_root(
            &blank.root,
            &BaseSnapshotRoot { root: blank.as_root(), until: Some(until) },
        )?;
        Ok(Blank { until, ..blank })
    }

    /// The lowest layers of every VM's memory and disk, and its kernel's modules. All three came from blanks.
    async fn layers_under_vms(&self) -> Result<BTreeSet<Id>> {
        let mut in_use = BTreeSet::new();
        for (owner, layers) in self.volumes.attached().await? {
            in_use
                .extend([layers.disk, layers.memory].into_iter().flat_map(|stack| stack.into_iter().take(1)));
            // One that is being written is of a start, whose blank the grace period keeps.
            in_use.extend(self.modules_of(&owner).map(|layer| layer.id));
        }
        Ok(in_use)
    }
}
