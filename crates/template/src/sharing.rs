//! In a cluster, a new template is on one node until that has uploaded it, and any node may change it meanwhile.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use aenv_types::{GcRoot, Id, Template};

use crate::{Error, ProjectTemplates, Result, Templates, blocking};

/// Within the minute that E2B's clients wait.
const TIMEOUT: Duration = Duration::from_secs(45);
const BETWEEN_LOOKS: Duration = Duration::from_millis(100);

impl Templates {
    /// Notes which have reached the store, of those that an earlier server or a dead node was uploading.
    pub async fn reconcile(&self) -> Result<()> {
        for template in self.catalog.staged_templates().await? {
            self.of(&template.project).check_stored(&template).await?;
        }
        Ok(self.catalog.recover_for_the_expelled(&self.store).await?)
    }
}

impl ProjectTemplates {
    /// Returns once this node can read it.
    pub async fn reach(&self, template: &Template) -> Result<()> {
        let (began, mut holder) = (Instant::now(), template.staged_on.clone());
        while let Some(node) = holder.filter(|node| node != self.all.node()) {
            if !self.all.has_node(&node).await? {
                let is_stored = self.check_stored(template).await?;
                return if is_stored { Ok(()) } else { Err(Error::Stranded(template.id.clone(), node)) };
            }
            if began.elapsed() > TIMEOUT {
                return Err(Error::NotYetStored(template.id.clone(), node));
            }
            tokio::time::sleep(BETWEEN_LOOKS).await;
            holder = self.find(template.id.as_str()).await?.staged_on;
        }
        Ok(())
    }

    /// For a root that this node has just staged. Another node's later one may reach the store first, so once this one
    /// is there it is compared with the record, and replaced if it is out of date.
    pub(crate) fn follow(&self, id: &Id, mut written: GcRoot) {
        if !self.all.is_shared() {
            return;
        }
        let (this, id) = (self.clone(), id.clone());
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
    async fn confirm(&self, id: &Id, written: &GcRoot) -> Result<Option<GcRoot>> {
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
        let (store, manifest) = (self.store.clone(), template.snapshot.clone());
        match blocking(move || store.manifest(&manifest)).await {
            Ok(_) if self.store.is_durable(&template.snapshot) => {
                Ok(self.catalog.note_template_stored(&template.id).await.map(|()| true)?)
            }
            Err(Error::Io(error)) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => outcome.map(|_| false),
        }
    }
}
