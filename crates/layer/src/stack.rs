//! Many layers behind one index, so that a read costs the same at any depth.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use rangemap::RangeSet;

use crate::extent::Extent;
use crate::{Layer, Reach, Source, in_memory};

/// The pieces of a file that begin in one window of this size are read together.
const WINDOW: u64 = 64 << 10;

/// An extent that no higher layer hides.
#[derive(Clone)]
struct Span {
    extent: Extent,
    /// Each span holds its own file, so a layer's file is closed once higher layers hide all of it.
    file: Arc<dyn Source>,
}

#[derive(Clone, Default)]
pub struct Stack {
    /// Disjoint and in order. What no span covers reads as zeros.
    spans: Vec<Span>,
    size: u64,
}

impl Stack {
    /// Wraps `source` as a stack. The source must accept reads at any offset, even past its size.
    pub fn over(source: Arc<dyn Source>) -> Self {
        let extent = Extent { start: 0, end: u64::MAX, stored_at: Some(0) };
        Self { size: source.size(), spans: vec![Span { extent, file: source }] }
    }

    /// Returns this stack with `layer` on top, placed so that the layer's first byte is at `offset`.
    #[must_use]
    pub fn with(&self, layer: &Layer, offset: u64) -> Self {
        let below =
            |start, end| self.lookup(start, end).map(|(extent, file)| Span { extent, file: file.clone() });
        let mut spans = Vec::with_capacity(self.spans.len() + layer.extents.len());
        let mut covered = 0;
        for extent in &layer.extents {
            let [start, end] = [extent.start, extent.end].map(|at| at.saturating_add(offset));
            let extent = Extent { start, end, ..*extent };
            spans.extend(below(covered, extent.start));
            if extent.stored_at.is_some() {
                spans.push(Span { extent, file: layer.file.clone() });
            }
            covered = extent.end;
        }
        spans.extend(below(covered, u64::MAX));
        let size = if layer.disk_size == 0 { self.size } else { offset.saturating_add(layer.disk_size) };
        Self { spans, size }
    }

    /// Reads `ranges` into `buffer`, end to end. The buffer must hold zeros.
    ///
    /// What lies close together in a file is read at once, because each read decodes a whole compressed block.
    pub fn read_scattered(&self, reach: Reach, ranges: &[Range<u64>], buffer: &mut [u8]) -> io::Result<()> {
        let mut pieces = Vec::new();
        let mut filled = 0;
        for range in ranges {
            for (extent, file) in self.lookup(range.start, range.end) {
                let Range { start, end } = extent.within(range.start);
                pieces.extend(extent.stored_at.map(|at| (file, at, filled + start..filled + end)));
            }
            filled += in_memory(range.end - range.start);
        }
        pieces.sort_by_key(|(file, at, _)| (Arc::as_ptr(file).addr(), *at));
        let mut stored = Vec::new();
        for near in pieces.chunk_by(|a, b| Arc::ptr_eq(a.0, b.0) && a.1 / WINDOW == b.1 / WINDOW) {
            let (file, first, _) = near[0];
            let end = near.iter().map(|(_, at, place)| in_memory(at - first) + place.len()).max();
            stored.resize(end.unwrap_or(0), 0);
            file.read_within(reach, &mut stored, first)?;
            for (_, at, place) in near {
                buffer[place.clone()].copy_from_slice(&stored[in_memory(at - first)..][..place.len()]);
            }
        }
        Ok(())
    }

    /// Where this stack, which is `lower` with the layers `upper` on top, may differ from `lower`.
    pub fn changes(&self, lower: &Self, upper: &[Layer]) -> Vec<Range<u64>> {
        let covered = upper.iter().flat_map(|layer| &layer.extents);
        // Where neither stores anything, both have zeros.
        let stored =
            covered.flat_map(|it| self.lookup(it.start, it.end).chain(lower.lookup(it.start, it.end)));
        RangeSet::from_iter(stored.map(|(extent, _)| extent.start..extent.end)).into_iter().collect()
    }

    fn lookup(&self, start: u64, end: u64) -> impl Iterator<Item = (Extent, &Arc<dyn Source>)> {
        let first = self.spans.partition_point(|span| span.extent.end <= start);
        self.spans[first..]
            .iter()
            .take_while(move |span| start < end && span.extent.start < end)
            .map(move |span| (span.extent.clip(start, end), &span.file))
    }
}

impl Source for Stack {
    /// Where the highest layer's disk ends. Reads past it succeed, with zeros.
    fn size(&self) -> u64 {
        self.size
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let mut filled = 0;
        for (extent, file) in self.lookup(offset, offset.saturating_add(buffer.len() as u64)) {
            let Some(stored_at) = extent.stored_at else { continue };
            let place = extent.within(offset);
            buffer[filled..place.start].fill(0);
            filled = place.end;
            file.read_within(reach, &mut buffer[place], stored_at)?;
        }
        buffer[filled..].fill(0);
        Ok(())
    }
}
