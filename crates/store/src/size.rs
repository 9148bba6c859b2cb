//! How much room a layer takes, for quotas.

use std::io;
use std::os::unix::fs::MetadataExt;

use aenv_types::Id;

use crate::{Shelf, Store};

impl Store {
    /// The layer's size, if it is still in staging. This never waits for the bucket.
    pub fn staged_layer_bytes(&self, id: &Id) -> Option<u64> {
        let file = self.staging.path(Shelf::Layers, id.as_str()).metadata().ok()?;
        // A sealed layer may have holes.
        Some(file.len().min(file.blocks() * 512))
    }

    /// The layer's size in the bucket.
    pub fn stored_layer_bytes(&self, id: &Id) -> io::Result<u64> {
        Ok(self.bucket.read(&Shelf::Layers.key(id), 0..1)?.size)
    }
}
