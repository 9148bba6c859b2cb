//! Compaction: merges several layers into one.

use std::io;

use crate::extent::{Extent, ExtentMap};
use crate::{Layer, Source, Stack, WritableLayer};

const STEP: usize = 1 << 20;

/// Writes the combined content of `layers`, lowest first, to `output`. Their zeros still hide the layers below.
pub fn merge(layers: &[Layer], output: &mut WritableLayer) -> io::Result<()> {
    let mut covered = ExtentMap::default();
    let mut stack = Stack::default();
    for layer in layers {
        layer.extents.iter().for_each(|extent| covered.insert(Extent { stored_at: None, ..*extent }));
        stack = stack.with(layer, 0);
    }
    for extent in covered.iter() {
        for start in (extent.start..extent.end).step_by(STEP) {
            let mut bytes = vec![0; crate::in_memory(extent.end - start).min(STEP)];
            stack.read_at(&mut bytes, start)?;
            output.write_at(&bytes, start)?;
        }
    }
    Ok(())
}
