//! Compaction: merges several layers into one.

use std::io;
use std::ops::Range;

use rangemap::RangeSet;

use crate::{Layer, Source, Stack, WritableLayer};

const STEP: usize = 1 << 20;

/// Writes the combined content of `layers`, lowest first, to `output`. Their zeros still hide the layers below.
pub fn merge(layers: &[Layer], output: &mut WritableLayer) -> io::Result<()> {
    let stack = layers.iter().fold(Stack::default(), |stack, layer| stack.with(layer, 0));
    for range in covered(layers) {
        for start in range.clone().step_by(STEP) {
            let mut bytes = vec![0; crate::in_memory(range.end - start).min(STEP)];
            stack.read_at(&mut bytes, start)?;
            output.write_at(&bytes, start)?;
        }
    }
    Ok(())
}

/// The ranges in which `layers` hide those below them, in order.
fn covered(layers: &[Layer]) -> Vec<Range<u64>> {
    let extents = layers.iter().flat_map(|layer| &layer.extents);
    extents.map(|extent| extent.start..extent.end).collect::<RangeSet<_>>().into_iter().collect()
}
