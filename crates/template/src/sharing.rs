//! In a cluster, a new template is on one node until that has uploaded it, and any node may change it meanwhile.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use aenv_sync::blocking;
use aenv_types::{GcRoot, Template, TemplateId};

use crate::{Error, ProjectTemplates, Result, Templates};

/// Shorter than the minute for which E2B's clients wait.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

impl Templates {
    /// Checks the templates that a previous process or a dead node was uploading, and records which reached the store.
    pub async fn reconcile(&self) -> Result<()> {
        for template in self.catalog.staged_templates().await? {
            self.of(&template.project).check_stored(&template).await?;
        }
        Ok(self.catalog.recover_for_the_expelled(&self.store).await?)
    }
}

impl ProjectTemplates {
    /// Waits until the node that has staged `template` has uploaded it, unless that is this node.
    pub async fn wait_until_readable(&self, template: &Template) -> Result<()> {
        let began = Instant::now();
        let mut holder = template.staged_on.clone();
        while let Some(node) = holder.filter(|node| node != self.all.node()) {
            if !self.all.has_node(&node).await? {
                let is_stored = self.check_stored(template).await?;
                return if is_stored { Ok(()) } else { Err(Error::Stranded(template.id.clone(), node)) };
            }
            if began.elapsed() > UPLOAD_TIMEOUT {
                return Err(Error::NotYetStored(template.id.clone(), node));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            holder = self.find(template.id.as_str()).await?.staged_on;
        }
        Ok(())
    }

    /// Follows the upload of a GC root that this node has just staged. Another node's newer root may reach the store
    /// first and be overwritten, so the uploaded root is compared with the record, and replaced if it is out of date.
    pub(crate) fn confirm_upload(&self, id: &TemplateId, mut written: GcRoot) {
        if self.staging_node.is_none() {
            return;
        }
        let this = self.clone();
        let id = id.clone();
        tokio::spawn(async move {
            loop {
                match this.confirm(&id, &written).await {
                    Ok(None) => return,
                    Ok(Some(corrected)) => written = corrected,
                    Err(_) => tokio::time::sleep(Duration::from_secs(1)).await,
                }
            }
        });
    }

    /// Returns the root that it has staged in place of `written`, if one was needed.
    async fn confirm(&self, id: &TemplateId, written: &GcRoot) -> Result<Option<GcRoot>> {
        self.store.flush(Duration::MAX).await?;
        let _in_order = self.writing.lock().await;
        let template = self.catalog.template(id.as_str()).await?.filter(|template| template.id == *id);
        if template.as_ref().is_some_and(|template| template.staged_on.as_ref() == Some(self.all.node())) {
            self.catalog.note_template_stored(id).await?;
        }
        let right = match template {
            Some(template) => Some(template.root()).filter(|root| root.holder != written.holder),
            None => Some(written.clone().ended()).filter(|_| !written.has_ended()),
        };
        if let Some(root) = &right {
            self.catalog.put_root(&self.store, id, root).await?;
        }
        Ok(right)
    }

    async fn check_stored(&self, template: &Template) -> Result<bool> {
        let store = self.store.clone();
        let manifest = template.snapshot.clone();
        match blocking(move || store.manifest(&manifest)).await {
            Ok(_) if self.store.is_durable(&template.snapshot) => {
                Ok(self.catalog.note_template_stored(&template.id).await.map(|()| true)?)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => Ok(outcome.map(|_| false)?),
        }
    }
}
