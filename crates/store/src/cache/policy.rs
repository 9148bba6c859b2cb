//! The cache's eviction policy: S3-FIFO (Yang et al., SOSP 2023).
//!
//! A new chunk enters a small queue and is evicted from there unless it is used again, so a scan displaces only that
//! queue. A chunk that returns soon after its eviction (a ghost) goes straight to the main queue.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::Key;

/// One pass over a chunk takes several reads, which must not count as its reuse.
const SAME_USE: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Default)]
struct Slot {
    key: Key,
    first_use: Option<Instant>,
    reuses: u8,
}

#[derive(Default)]
pub(super) struct Policy {
    capacity: usize,
    slots: Vec<Slot>,
    small: VecDeque<usize>,
    main: VecDeque<usize>,
    ghosts: HashSet<Key>,
    ghost_order: VecDeque<Key>,
}

impl Policy {
    /// `held` has the keys of the slots that are filled already, from slot 0 on.
    pub(super) fn new(capacity: usize, held: impl Iterator<Item = Key>) -> Self {
        let slots: Vec<_> = held.map(|key| Slot { key, ..Slot::default() }).collect();
        Self { capacity, main: (0..slots.len()).collect(), slots, ..Self::default() }
    }

    pub(super) fn touch(&mut self, slot: usize, now: Instant) {
        let slot = &mut self.slots[slot];
        if now - *slot.first_use.get_or_insert(now) > SAME_USE {
            slot.first_use = Some(now);
            slot.reuses = 3.min(slot.reuses + 1);
        }
    }

    /// Frees a slot and returns it with the key that it held. The slot is in no queue until [`Self::admit`].
    pub(super) fn vacate(&mut self) -> Option<(usize, Key)> {
        if self.slots.len() < self.capacity {
            self.slots.push(Slot::default());
            return Some((self.slots.len() - 1, Key::default()));
        }
        loop {
            let from_small = self.small.len() > self.capacity / 10 || self.main.is_empty();
            let index = if from_small { self.small.pop_front() } else { self.main.pop_front() }?;
            let slot = &mut self.slots[index];
            if slot.reuses > 0 {
                slot.reuses -= 1;
                self.main.push_back(index);
                continue;
            }
            if from_small && self.ghosts.insert(slot.key) {
                self.ghost_order.push_back(slot.key);
                for oldest in self.ghost_order.drain(..self.ghost_order.len().saturating_sub(self.capacity)) {
                    self.ghosts.remove(&oldest);
                }
            }
            return Some((index, slot.key));
        }
    }

    pub(super) fn admit(&mut self, slot: usize, key: Key) {
        self.slots[slot] = Slot { key, ..Slot::default() };
        if self.ghosts.contains(&key) { &mut self.main } else { &mut self.small }.push_back(slot);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn a_scan_displaces_no_working_set_and_a_new_one_gets_in() {
        let (mut policy, mut held, mut now) =
            (Policy::new(100, std::iter::empty()), HashMap::new(), Instant::now());
        let mut misses = |keys: std::ops::Range<Key>| {
            now += 2 * SAME_USE;
            let is_miss = |key: &Key| {
                let was_held = held.contains_key(key);
                if !was_held {
                    let (slot, old) = policy.vacate().unwrap();
                    held.remove(&old);
                    held.insert(*key, slot);
                    policy.admit(slot, *key);
                }
                (0..3).for_each(|_| policy.touch(held[key], now));
                !was_held
            };
            keys.filter(is_miss).count()
        };
        assert_eq!([misses(1..81), misses(1..81), misses(1000..3000), misses(1..81)], [80, 0, 2000, 0]);
        assert_eq!((0..5).map(|_| misses(201..281)).last(), Some(0));
    }
}
