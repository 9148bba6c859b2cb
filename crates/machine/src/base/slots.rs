//! Which base snapshots a node has, or is making, and which of them to give up.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant, SystemTime};

use aenv_types::{LayerId, Shape};
use tokio::sync::watch;

use super::stored::BaseSnapshot;

/// The most memories, and the most disks. Callers choose the sizes, so there could be millions.
const MAX_PER_KIND: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Memory { vcpus: u32, mib: u32 },
    Disk { mib: u32 },
}

impl Kind {
    pub(super) fn memory(shape: Shape) -> Self {
        Self::Memory { vcpus: shape.vcpus, mib: shape.memory_mib }
    }

    pub(super) fn disk(shape: Shape) -> Self {
        Self::Disk { mib: shape.disk_mib }
    }
}

/// `None` while the base snapshot is being made.
pub(super) type Outcome = Option<Result<BaseSnapshot, String>>;

struct Slot {
    outcome: watch::Sender<Outcome>,
    used_at: Instant,
    /// It is of the default shape, and is never given up for lack of use.
    is_pinned: bool,
}

impl Slot {
    fn base(&self) -> Option<BaseSnapshot> {
        self.outcome.borrow().clone()?.ok()
    }
}

#[derive(Default)]
pub(super) struct Slots(HashMap<Kind, Slot>);

impl Slots {
    /// Also says whether the slot is new, and so has to be filled.
    pub(super) fn subscribe(&mut self, kind: Kind, is_pinned: bool) -> (watch::Receiver<Outcome>, bool) {
        let is_new = !self.has(kind);
        let new = || Slot { outcome: watch::Sender::default(), used_at: Instant::now(), is_pinned };
        let slot = self.0.entry(kind).or_insert_with(new);
        slot.used_at = Instant::now();
        slot.is_pinned |= is_pinned;
        (slot.outcome.subscribe(), is_new)
    }

    pub(super) fn has(&self, kind: Kind) -> bool {
        self.0.contains_key(&kind)
    }

    /// After a failure, the next caller tries again.
    pub(super) fn fill(&mut self, kind: Kind, outcome: Result<BaseSnapshot, String>) {
        let has_failed = outcome.is_err();
        self.0.get(&kind).inspect(|slot| _ = slot.outcome.send_replace(Some(outcome)));
        if has_failed {
            self.0.remove(&kind);
        }
    }

    /// Removes the empty slot if nobody waits for it any more, and says whether it did.
    pub(super) fn remove_if_abandoned(&mut self, kind: Kind) -> bool {
        self.0.get(&kind).is_some_and(|slot| slot.outcome.is_closed()) && self.0.remove(&kind).is_some()
    }

    pub(super) fn ready(&self) -> impl Iterator<Item = (Kind, BaseSnapshot)> {
        self.0.iter().filter_map(|(kind, slot)| Some((*kind, slot.base()?)))
    }

    /// Whether `layers` are the memory of a base snapshot.
    pub(super) fn has_memory(&self, layers: &[LayerId]) -> bool {
        self.0.values().any(|slot| match &*slot.outcome.borrow() {
            Some(Ok(base)) => base.snapshot.memory.as_ref().is_some_and(|own| own.layers == layers),
            _ => false,
        })
    }

    pub(super) fn is_overfull(&self) -> bool {
        let disks = self.0.keys().filter(|kind| matches!(kind, Kind::Disk { .. })).count();
        disks.max(self.0.len() - disks) > MAX_PER_KIND
    }

    /// Removes the base snapshots that have had no use for `max_idle`, those whose roots have lapsed, and the least recently
    /// used past the limit. Having a layer `in_use` by a VM counts as a use.
    pub(super) fn evict(
        &mut self,
        max_idle: Duration,
        in_use: &BTreeSet<LayerId>,
    ) -> Vec<(Kind, BaseSnapshot)> {
        let mut ranked = Vec::new();
        for (kind, slot) in &mut self.0 {
            let Some(base) = slot.base() else { continue };
            // All base snapshots of one kernel share its modules, so only the lowest layer tells.
            let is_in_use = base.layers().next().is_some_and(|layer| in_use.contains(layer));
            let is_wanted = slot.is_pinned || is_in_use || slot.used_at.elapsed() < max_idle;
            let is_sound = base.until > SystemTime::now();
            ranked.push(((slot.is_pinned, is_in_use, slot.used_at), is_wanted && is_sound, *kind, base));
        }
        ranked.sort_by_key(|(rank, ..)| Reverse(*rank));
        let mut memories = 0;
        let mut disks = 0;
        let mut evicted = Vec::new();
        for (_, may_stay, kind, base) in ranked {
            let kept = if matches!(kind, Kind::Disk { .. }) { &mut disks } else { &mut memories };
            if may_stay && *kept < MAX_PER_KIND {
                *kept += 1;
            } else {
                self.0.remove(&kind);
                evicted.push((kind, base));
            }
        }
        evicted
    }
}

#[cfg(test)]
mod tests {
    use aenv_types::{Id, ManifestId, Snapshot};

    use super::*;

    const DAY: Duration = Duration::from_secs(24 * 3600);

    /// Returns its layer.
    fn add(slots: &mut Slots, mib: u32, is_pinned: bool, until: SystemTime) -> LayerId {
        let layer = LayerId::random();
        let snapshot = Snapshot { disk: vec![layer.clone()], ..Snapshot::default() };
        slots.subscribe(Kind::Disk { mib }, is_pinned);
        slots.fill(
            Kind::Disk { mib },
            Ok(BaseSnapshot { root: Id::random(), manifest: ManifestId::random(), snapshot, until }),
        );
        layer
    }

    fn sizes(slots: &Slots) -> Vec<u32> {
        (0..100).filter(|mib| slots.has(Kind::Disk { mib: *mib })).collect()
    }

    #[test]
    fn many_sizes_displace_neither_the_default_nor_those_in_use() {
        let mut slots = Slots::default();
        let until = SystemTime::now() + DAY;
        let layers: Vec<_> = (0..100).map(|mib| add(&mut slots, mib, mib == 0, until)).collect();
        let in_use = [layers[1].clone()].into();
        slots.subscribe(Kind::Disk { mib: 2 }, false);
        assert!(slots.is_overfull());

        assert_eq!(slots.evict(DAY, &in_use).len(), 100 - MAX_PER_KIND);
        assert_eq!(sizes(&slots), (0..3).chain(87..100).collect::<Vec<_>>());
        slots.evict(Duration::ZERO, &in_use);
        assert_eq!(sizes(&slots), [0, 1]);
    }

    #[test]
    fn a_base_snapshot_whose_root_has_lapsed_is_not_used_again() {
        let mut slots = Slots::default();
        let layer = add(&mut slots, 0, true, SystemTime::UNIX_EPOCH);
        assert_eq!(slots.evict(DAY, &[layer].into()).len(), 1);
    }
}
