//! Sandboxes' IDs with their access tokens, for finding the one that has signed a URL.

use aenv_sync::lock;

use crate::{Result, Sandboxes};

impl Sandboxes {
    /// Of those that run on this node. It asks the catalog nothing.
    pub fn running_tokens(&self) -> Vec<(String, String)> {
        let inboxes = lock(&self.context.inboxes);
        let running = inboxes.values().filter_map(|inbox| inbox.running.as_ref());
        running.map(|sandbox| (sandbox.id.to_string(), sandbox.access_token.clone())).collect()
    }

    /// Of all in the catalog. They are read in small batches, so that other queries do not wait for long.
    pub async fn stored_tokens(&self) -> Result<Vec<(String, String)>> {
        let mut tokens: Vec<(String, String)> = Vec::new();
        loop {
            let batch = self.context.catalog.access_tokens(tokens.last().map_or("", |(id, _)| id)).await?;
            if batch.is_empty() {
                return Ok(tokens);
            }
            tokens.extend(batch);
        }
    }
}
