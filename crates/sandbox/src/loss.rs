//! A sandbox whose VM went with its node. What it had stored may still be worth much to its user.

use aenv_catalog::{Ending, Reason, Sandbox, TemplateQuery, Window};
use aenv_store::Id;

use crate::Result;
use crate::actor::Context;
use crate::ending::verdict;

impl Context {
    pub(crate) async fn record_loss(&self, sandbox: &Sandbox, cause: &str) -> Result<()> {
        let last_snapshot =
            if self.catalog.is_shared() { Some(self.last_snapshot(sandbox).await?) } else { None };
        self.record_ending(
            sandbox,
            Ending { last_snapshot, ..verdict(Reason::Lost, None, Some(cause.into())) },
        )
        .await
    }

    /// Its last capture that is in the store, which becomes a snapshot unless it is one. Or else its template.
    async fn last_snapshot(&self, sandbox: &Sandbox) -> Result<Id> {
        let templates = self.templates.of(&sandbox.project);
        for manifest in sandbox.fallbacks.iter().rev() {
            if !self.node.can_read(manifest).await? {
                continue;
            }
            let mut captured = self.node.manifest(manifest).await?;
            captured.image.defaults.env.extend(sandbox.settings.env.clone());
            let newest = TemplateQuery {
                sandbox: Some(sandbox.id.to_string()),
                window: Window::newest(1),
                ..Default::default()
            };
            let newest = templates.list(newest).await?.pop();
            if let Some(newest) = &newest
                && self
                    .node
                    .manifest(&newest.snapshot)
                    .await
                    .is_ok_and(|own| own.synced_if(true) == captured.clone().synced_if(true))
            {
                return Ok(newest.id.clone());
            }
            return Ok(templates.rescue(&captured, sandbox).await?.id);
        }
        Ok(sandbox.settings.template.clone())
    }
}
