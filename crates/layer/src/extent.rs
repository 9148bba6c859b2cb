//! Ranges of a disk, and where their bytes lie.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::in_memory;

/// The disk's bytes `start..end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub(crate) start: u64,
    pub(crate) end: u64,
    /// The position of the first byte in the layer's file. `None` reads as zeros and hides lower layers.
    pub(crate) stored_at: Option<u64>,
}

impl Extent {
    /// The part inside `start..end`, which must overlap this extent.
    pub(crate) fn clip(self, start: u64, end: u64) -> Self {
        let start = start.max(self.start);
        Self { start, end: end.min(self.end), stored_at: self.stored_at.map(|at| at + (start - self.start)) }
    }

    /// This extent's range in a buffer whose first byte is the disk's byte `origin`.
    pub(crate) fn within(self, origin: u64) -> Range<usize> {
        in_memory(self.start - origin)..in_memory(self.end - origin)
    }

    fn is_continued_by(self, next: Self) -> bool {
        self.end == next.start && self.stored_at.map(|at| at + (self.end - self.start)) == next.stored_at
    }
}

/// Disjoint extents in order. A new one replaces what it overlaps.
#[derive(Default)]
pub(crate) struct ExtentMap {
    by_start: BTreeMap<u64, Extent>,
}

impl ExtentMap {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Extent> {
        self.by_start.values().copied()
    }

    /// The mapped parts of `start..end`.
    pub(crate) fn lookup(&self, start: u64, end: u64) -> impl Iterator<Item = Extent> {
        self.overlapping(start, end).map(move |extent| extent.clip(start, end))
    }

    pub(crate) fn insert(&mut self, mut new: Extent) {
        for old in self.overlapping(new.start, new.end).collect::<Vec<_>>() {
            self.by_start.remove(&old.start);
            if old.start < new.start {
                self.by_start.insert(old.start, old.clip(old.start, new.start));
            }
            if old.end > new.end {
                self.by_start.insert(new.end, old.clip(new.end, old.end));
            }
        }
        if let Some(before) = self.last_before(new.start).filter(|before| before.is_continued_by(new)) {
            new = Extent { end: new.end, ..before };
        }
        self.by_start.insert(new.start, new);
    }

    fn overlapping(&self, start: u64, end: u64) -> impl Iterator<Item = Extent> {
        let straddling = self.last_before(start).filter(|extent| extent.end > start);
        straddling.into_iter().chain(self.by_start.range(start..end).map(|(_, extent)| *extent))
    }

    fn last_before(&self, offset: u64) -> Option<Extent> {
        self.by_start.range(..offset).next_back().map(|(_, extent)| *extent)
    }
}
