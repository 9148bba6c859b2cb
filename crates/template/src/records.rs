//! Changes templates' records together with their GC roots in the store.
//!
//! In a cluster, a new template is on one node until that has uploaded it, and any node may change it meanwhile.

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Reservation};
use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{GcRoot, NodeId, Project, Template, TemplateId};

use crate::{Error, ProjectTemplates, Result, Storage, tagged_names};

/// Shorter than the minute for which E2B's clients wait.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(45);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// The templates of all projects.
#[derive(Clone)]
pub struct Templates {
    catalog: Catalog,
    store: Store,
    /// This node, if others read the catalog. A new template's record names it until the template is in the store, so
    /// that the others know to wait for it.
    staging_node: Option<NodeId>,
    /// Held during each change, so that GC roots reach the store in the order of the catalog's changes.
    writing: Arc<tokio::sync::Mutex<()>>,
}

impl Templates {
    pub fn new(catalog: Catalog, store: Store, staging_node: Option<NodeId>) -> Self {
        Self { catalog, store, staging_node, writing: Default::default() }
    }

    /// Whether other nodes wait for what this one has staged.
    pub fn has_remote_readers(&self) -> bool {
        self.staging_node.is_some()
    }

    pub fn storage(&self, project: &Project) -> Storage {
        Storage { catalog: self.catalog.of(project), store: self.store.clone() }
    }

    /// Checks the templates that a previous process or a dead node was uploading, and records which reached the store.
    pub async fn reconcile(&self) -> Result<()> {
        for template in self.catalog.staged_templates().await? {
            self.check_stored(&template).await?;
        }
        Ok(self.catalog.recover_for_the_expelled(&self.store).await?)
    }

    /// Changes the catalog and the store together, even if the caller hangs up.
    async fn write<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let only_one = self.writing.clone().lock_owned().await;
        tokio::spawn(async move { (change.await, only_one).0 }).await.map_err(io::Error::other)?
    }

    async fn check_stored(&self, template: &Template) -> Result<bool> {
        let store = self.store.clone();
        let manifest = template.snapshot.clone();
        match blocking(move || store.manifest(&manifest)).await {
            Ok(_) if self.store.is_durable(&template.snapshot) => {
                self.catalog.of(&template.project).note_template_stored(&template.id).await?;
                Ok(true)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
            outcome => Ok(outcome.map(|_| false)?),
        }
    }
}

impl ProjectTemplates {
    /// Adds a template. `reservation` counts for it in the quota until its record does.
    pub(crate) async fn record(
        &self,
        mut template: Template,
        reservation: Option<Reservation>,
    ) -> Result<Template> {
        template.staged_on = self.all.staging_node.clone();
        let this = self.clone();
        let change = async move {
            let _until_recorded = reservation;
            let Storage { catalog, store } = &this.storage;
            let root = (store, &*template.id, template.root());
            let renamed = catalog.with_root(root, catalog.add_template(&template)).await;
            if let Err(error) = catalog.attach_hold(&template.id).await {
                tracing::warn!("the template {} is left out of its project's storage: {error}", template.id);
            }
            let renamed = renamed?;
            this.confirm_upload(&template);
            this.renew_roots(renamed).await.map(|()| template)
        };
        self.all.write(change).await
    }

    /// Deletes this one template. Its sandboxes are not affected.
    pub async fn remove(&self, template: Template) -> Result<()> {
        let Storage { catalog, store } = self.storage.clone();
        let change = async move {
            let root = (&store, &*template.id, template.root());
            Ok(catalog.without_root(root, catalog.delete_template(&template.id)).await?)
        };
        self.all.write(change).await
    }

    /// Gives the tags of `family` to the template `to`, or to none.
    pub(crate) async fn move_tags(
        &self,
        family: &str,
        tags: &[String],
        to: Option<TemplateId>,
    ) -> Result<()> {
        self.move_names(tagged_names(family, tags)?, to).await
    }

    /// Gives `names`, which come from [`crate::parse_name`], to the template `to`, or to none.
    pub async fn move_names(&self, names: Vec<String>, to: Option<TemplateId>) -> Result<()> {
        let this = self.clone();
        let change = async move {
            let mut changed = this.catalog.move_names(&names, to.as_ref()).await?;
            changed.extend(to.map(|id| id.to_string()));
            this.renew_roots(changed).await
        };
        self.all.write(change).await
    }

    /// Rewrites the GC roots of templates whose names have changed, because a root includes its record.
    async fn renew_roots(&self, ids: Vec<String>) -> Result<()> {
        for id in ids {
            if let Some(template) = self.catalog.template(&id).await? {
                self.catalog.put_root(&self.all.store, &template.id, &template.root()).await?;
                self.confirm_upload(&template);
            }
        }
        Ok(())
    }

    /// Waits until the node that has staged `template` has uploaded it, unless that is this node.
    pub async fn wait_until_readable(&self, template: &Template) -> Result<()> {
        let began = Instant::now();
        let mut holder = template.staged_on.clone();
        while let Some(node) = holder.filter(|node| node != self.all.catalog.node()) {
            if !self.all.catalog.has_node(&node).await? {
                let is_stored = self.all.check_stored(template).await?;
                return if is_stored { Ok(()) } else { Err(Error::Stranded(template.id.clone(), node)) };
            }
            if began.elapsed() > UPLOAD_TIMEOUT {
                return Err(Error::NotYetStored(template.id.clone(), node));
            }
            tokio::time::sleep(POLL_INTERVAL).await;
            let current = self.catalog.template(template.id.as_str()).await?;
            holder = current.ok_or_else(|| Error::NotFound(template.id.to_string()))?.staged_on;
        }
        Ok(())
    }

    /// Follows the upload of a GC root that this node has just staged. Another node's newer root may reach the store
    /// first and be overwritten, so the uploaded root is compared with the record, and replaced if it is out of date.
    fn confirm_upload(&self, template: &Template) {
        if !self.all.has_remote_readers() {
            return;
        }
        let this = self.clone();
        let id = template.id.clone();
        let mut written = template.root();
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
        self.all.catalog.flush_root(&self.all.store, id, Duration::MAX).await?;
        let _in_order = self.all.writing.lock().await;
        let template = self.catalog.template(id.as_str()).await?.filter(|template| template.id == *id);
        if template.as_ref().is_some_and(|template| template.staged_on == self.all.staging_node) {
            self.catalog.note_template_stored(id).await?;
        }
        let right = match template {
            Some(template) => Some(template.root()).filter(|root| root.holder != written.holder),
            None => Some(written.clone().ended()).filter(|_| !written.has_ended()),
        };
        if let Some(root) = &right {
            self.catalog.put_root(&self.all.store, id, root).await?;
        }
        Ok(right)
    }
}
