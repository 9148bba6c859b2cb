//! Each segment of a layer has a home node. That one fetches it from the store, and the others fetch it from there.
//!
//! So a burst on one image costs the store what one node would, and a large layer's traffic is spread over many.

use std::ops::Range;
use std::time::Duration;

use aenv_store::SEGMENT;
use aenv_types::LayerId;
use bytes::Bytes;
use tokio::time::timeout;

use crate::Cluster;

pub const LAYERS_PATH: &str = "/aenv/peer/layers";
/// After this the reader asks the store itself.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

impl Cluster {
    /// Reads `range`, which lies within one segment, from its home. Returns `None` if that is this node, or fails.
    pub async fn read_layer(&self, layer: &LayerId, range: Range<u64>) -> Option<Bytes> {
        let segment = (range.start / SEGMENT).to_le_bytes();
        let home = self.home_of(&[layer.as_str().as_bytes(), &segment]).filter(|home| home != self.id())?;
        let path = format!("{LAYERS_PATH}/{layer}/{}/{}", range.start, range.end);
        let limit = usize::try_from(2 * SEGMENT).ok()?;
        let reading = async { axum::body::to_bytes(self.get(&home, &path).await?, limit).await.ok() };
        timeout(READ_TIMEOUT, reading).await.inspect_err(|_| self.mark_unreachable(&home)).ok()?
    }
}
