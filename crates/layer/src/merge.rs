//! Compaction: one layer in place of several.

use std::io;

use crate::extent::{Extent, ExtentMap};
use crate::{Layer, Source, Stack, WritableLayer};

const STEP: usize = 1 << 20;

/// Writes to `draft` what `layers`, lowest first, do to any stack below them. Their zeros go on hiding it.
pub fn merge(layers: &[Layer], draft: &mut WritableLayer) -> io::Result<()> {
    let (mut covered, mut stack) = (ExtentMap::default(), Stack::default());
    for layer in layers {
        layer.extents.iter().for_each(|extent| covered.insert(Extent { stored_at: None, ..*extent }));
        stack = stack.with(layer, 0);
    }
    for extent in covered.iter() {
        for start in (extent.start..extent.end).step_by(STEP) {
            let mut bytes = vec![0; crate::in_memory(extent.end - start).min(STEP)];
            stack.read_at(&mut bytes, start)?;
            draft.write_at(&bytes, start)?;
        }
    }
    Ok(())
}
