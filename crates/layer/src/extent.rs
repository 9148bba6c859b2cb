//! Ranges of a disk, and where their bytes lie.

use std::ops::Range;

use rangemap::RangeMap;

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
}

/// Disjoint extents in order. A new one replaces what it overlaps.
#[derive(Default)]
pub(crate) struct ExtentMap {
    /// Each range's position in the file less its position on the disk, modulo 2^64. That stays true for any part of
    /// the range, and is equal for neighbours that continue each other, which the map then joins.
    shifts: RangeMap<u64, Option<u64>>,
}

impl ExtentMap {
    pub(crate) fn iter(&self) -> impl Iterator<Item = Extent> {
        self.lookup(0, u64::MAX)
    }

    /// The mapped parts of `start..end`.
    pub(crate) fn lookup(&self, start: u64, end: u64) -> impl Iterator<Item = Extent> {
        self.shifts.overlapping(start..end).map(move |(range, shift)| {
            let stored_at = shift.map(|shift| range.start.wrapping_add(shift));
            Extent { start: range.start, end: range.end, stored_at }.clip(start, end)
        })
    }

    /// The extent must not be empty.
    pub(crate) fn insert(&mut self, Extent { start, end, stored_at }: Extent) {
        self.shifts.insert(start..end, stored_at.map(|at| at.wrapping_sub(start)));
    }
}
