//! What is left of a sandbox that was lost. Its last good capture may still be worth much to its user.

use std::time::Duration;

use aenv_catalog::{TemplateQuery, Window};
use aenv_image::Converter;
use aenv_machine::read_manifest;
use aenv_store::Store;
use aenv_sync::blocking;
use aenv_template::Templates;
use aenv_types::{LayerId, Sandbox, Snapshot, TemplateId};

use crate::error::Result;

/// The sandbox's callers wait meanwhile. What could not be read in this time is taken to be whole.
const VERIFY_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Salvage {
    pub(crate) store: Store,
    pub(crate) templates: Templates,
    pub(crate) converter: Converter,
}

impl Salvage {
    /// Makes a snapshot of the sandbox's last capture that can be read, unless it is one. With no such capture, this
    /// names the sandbox's template.
    ///
    /// With `verify` every byte of the capture is tested, because damage to it may be why the sandbox was lost.
    pub(crate) async fn last_snapshot(&self, sandbox: &Sandbox, verify: bool) -> Result<TemplateId> {
        for manifest in sandbox.fallbacks.iter().rev() {
            let mut captured = match read_manifest(&self.store, manifest).await {
                Err(error) if error.is_damage() => continue,
                captured => captured?,
            };
            if verify && self.is_damaged(&captured.disk).await {
                continue;
            }
            if let Some(memory) = &captured.memory
                && verify
                && self.is_damaged(&memory.layers).await
            {
                captured.memory = None;
            }
            captured.image.defaults.env.extend(sandbox.settings.env.clone());
            return self.as_snapshot(captured, sandbox).await;
        }
        Ok(sandbox.settings.template.clone())
    }

    async fn as_snapshot(&self, captured: Snapshot, sandbox: &Sandbox) -> Result<TemplateId> {
        let templates = self.templates.of(&sandbox.project);
        let newest = TemplateQuery {
            sandbox: Some(sandbox.id.to_string()),
            window: Window::newest(1),
            ..Default::default()
        };
        if let Some(newest) = templates.list(newest).await?.pop()
            && let Ok(own) = read_manifest(&self.store, &newest.snapshot).await
            && own.synced_if(true) == captured.clone().synced_if(true)
        {
            return Ok(newest.id);
        }
        Ok(templates.rescue(&captured, sandbox).await?.id)
    }

    /// An outage is no damage.
    async fn is_damaged(&self, layers: &[LayerId]) -> bool {
        let (converter, layers) = (self.converter.clone(), layers.to_vec());
        let reading = blocking(move || {
            let reader = converter.reader()?;
            let is_damaged = |id| reader.verify(id).is_err_and(|error| aenv_store::is_damage(&error));
            anyhow::Ok(layers.iter().any(is_damaged))
        });
        matches!(tokio::time::timeout(VERIFY_TIMEOUT, reading).await, Ok(Ok(true)))
    }
}
