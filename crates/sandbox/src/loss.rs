//! What is left of a sandbox that was lost. Its last good capture may still be worth much to its user.

use std::io;
use std::time::Duration;

use aenv_catalog::{TemplateQuery, Window};
use aenv_image::Converter;
use aenv_sync::blocking;
use aenv_types::{Id, Sandbox, Snapshot};

use crate::actor::Context;
use crate::{Node, Result};

/// The sandbox's callers wait meanwhile. What could not be read in this time is taken to be whole.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(60);

impl Context {
    /// Its last capture that can be read, which becomes a snapshot unless it is one. Or else its template.
    ///
    /// With `verify` every byte of the capture is tested, because damage to it may be why the sandbox was lost.
    pub(crate) async fn last_snapshot(&self, sandbox: &Sandbox, verify: bool) -> Result<Id> {
        for manifest in sandbox.fallbacks.iter().rev() {
            if !self.node.can_read(manifest).await? {
                continue;
            }
            let mut captured = self.node.manifest(manifest).await?;
            if verify && self.node.is_damaged(&captured.disk).await {
                continue;
            }
            if let Some(memory) = &captured.memory
                && verify
                && self.node.is_damaged(&memory.layers).await
            {
                captured.memory = None;
            }
            captured.image.defaults.env.extend(sandbox.settings.env.clone());
            return self.as_snapshot(captured, sandbox).await;
        }
        Ok(sandbox.settings.template.clone())
    }

    async fn as_snapshot(&self, captured: Snapshot, sandbox: &Sandbox) -> Result<Id> {
        let templates = self.templates.of(&sandbox.project);
        let newest = TemplateQuery {
            sandbox: Some(sandbox.id.to_string()),
            window: Window::newest(1),
            ..Default::default()
        };
        if let Some(newest) = templates.list(newest).await?.pop()
            && let Ok(own) = self.node.manifest(&newest.snapshot).await
            && own.synced_if(true) == captured.clone().synced_if(true)
        {
            return Ok(newest.id);
        }
        Ok(templates.rescue(&captured, sandbox).await?.id)
    }
}

impl Node {
    /// An outage is no damage.
    async fn is_damaged(&self, layers: &[Id]) -> bool {
        let (converter, layers) = (Converter::new(self.store.clone(), &self.scratch), layers.to_vec());
        let reading = blocking(move || {
            let reader = converter.reader().map_err(io::Error::other)?;
            io::Result::Ok(
                layers.iter().any(|id| reader.verify(id).is_err_and(|error| aenv_store::is_damage(&error))),
            )
        });
        matches!(tokio::time::timeout(VERIFY_TIMEOUT, reading).await, Ok(Ok(true)))
    }
}
