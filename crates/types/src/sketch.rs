//! Which layers a node has used recently, and so has in its cache, in a size that fits a heartbeat.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};

use crate::{LayerId, Snapshot};

const BYTES: usize = 256;
/// With two generations of this many layers, the rate of false positives is about one in twenty.
const GENERATION: usize = 128;

/// A Bloom filter.
#[derive(Clone, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Sketch([u8; BYTES]);

/// A layer's two bits. Every version of aenv must compute the same ones.
#[derive(Clone, Copy)]
pub struct Mark([usize; 2]);

pub fn mark(layer: &LayerId) -> Mark {
    let hash = crc32c::crc32c(layer.as_str().as_bytes()) as usize;
    Mark([hash, hash >> 16].map(|half| half % (8 * BYTES)))
}

impl Sketch {
    pub fn has(&self, Mark(bits): Mark) -> bool {
        bits.iter().all(|bit| self.0[bit / 8] & (1 << (bit % 8)) != 0)
    }
}

impl Default for Sketch {
    fn default() -> Self {
        Self([0; BYTES])
    }
}

impl From<Sketch> for String {
    fn from(sketch: Sketch) -> Self {
        BASE64_STANDARD.encode(sketch.0)
    }
}

impl TryFrom<String> for Sketch {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).ok().and_then(|bytes| bytes.try_into().ok()).map(Self).ok_or("no sketch")
    }
}

#[derive(Default)]
pub struct RecentLayers {
    newer: Sketch,
    older: Sketch,
    /// How many layers the newer sketch has.
    count: usize,
}

impl RecentLayers {
    pub fn add(&mut self, snapshot: &Snapshot) {
        for mark in snapshot.layers().iter().map(mark) {
            if self.count == GENERATION {
                self.older = std::mem::take(&mut self.newer);
                self.count = 0;
            }
            self.count += usize::from(!self.newer.has(mark));
            mark.0.iter().for_each(|bit| self.newer.0[bit / 8] |= 1 << (bit % 8));
        }
    }

    pub fn sketch(&self) -> Sketch {
        Sketch(std::array::from_fn(|index| self.newer.0[index] | self.older.0[index]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Id;

    #[test]
    fn recent_layers_are_there_and_few_old_ones_seem_to_be() {
        let layers: Vec<_> =
            (0..2000u32).map(|number| LayerId::from(Id::derived(&[&number.to_le_bytes()]))).collect();
        let mut recent = RecentLayers::default();
        recent.add(&Snapshot { disk: layers.clone(), ..Snapshot::default() });
        let sketch = Sketch::try_from(String::from(recent.sketch())).unwrap();
        let found = |layers: &[LayerId]| layers.iter().filter(|layer| sketch.has(mark(layer))).count();
        assert_eq!(found(&layers[2000 - GENERATION..]), GENERATION);
        assert!(found(&layers[..1000]) < 80);
    }
}
