//! Templates: named snapshots, made from images or from sandboxes. And the upkeep of the store that holds them.

mod import;
mod name;
mod upkeep;

use std::io;

use aenv_catalog::{Catalog, Source, Template, TemplateQuery};
use aenv_store::{Image, Shape, Snapshot, Store};
use jiff::Timestamp;

pub use crate::import::Importer;
pub use crate::name::parse_name;
pub use crate::upkeep::{Reindexed, Upkeep};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("template {0:?} was not found: make it with `{remedy}`, or see `aenv template list`",
        remedy = if .0 == "base" { "aenv template base" } else { "aenv pull" })]
    NotFound(String),
    #[error("{0}")]
    InvalidName(String),
    #[error(transparent)]
    Image(#[from] aenv_image::Error),
    #[error(transparent)]
    Catalog(#[from] aenv_catalog::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone)]
pub struct Templates {
    catalog: Catalog,
    store: Store,
    /// So that roots reach the store in the order of the catalog's changes.
    writing: std::sync::Arc<tokio::sync::Mutex<()>>,
}

impl Templates {
    pub fn new(catalog: Catalog, store: Store) -> Self {
        Self { catalog, store, writing: Default::default() }
    }

    pub async fn find(&self, id_or_name: &str) -> Result<Template> {
        for spelling in name::spellings(id_or_name) {
            if let Some(template) = self.catalog.template(&spelling).await? {
                return Ok(template);
            }
        }
        Err(Error::NotFound(id_or_name.into()))
    }

    /// Finds it, and puts off its expiry.
    pub async fn take_into_use(&self, id_or_name: &str) -> Result<Template> {
        let template = self.find(id_or_name).await?;
        self.catalog.note_template_use(&template.id).await?;
        Ok(template)
    }

    pub async fn list(&self, query: TemplateQuery) -> Result<Vec<Template>> {
        Ok(self.catalog.templates(query).await?)
    }

    /// Whether it would outlive this host.
    pub fn is_durable(&self, template: &Template) -> bool {
        self.store.is_durable(&template.snapshot)
    }

    pub async fn manifest(&self, template: &Template) -> Result<Snapshot> {
        let (store, id) = (self.store.clone(), template.snapshot.clone());
        blocking(move || store.manifest(&id)).await
    }

    /// Sandboxes made from it are not affected.
    pub async fn delete(&self, id_or_name: &str) -> Result<()> {
        self.remove(self.find(id_or_name).await?).await
    }

    /// `name` comes from [`parse_name`]. If it names the same already, that template stays.
    pub async fn add_image(&self, name: String, image: Image, shape: Shape) -> Result<Template> {
        let snapshot = Snapshot { shape, image, ..Snapshot::default() };
        if let Some(same) = self.catalog.template(&name).await?
            && self.manifest(&same).await.is_ok_and(|old| old == snapshot)
        {
            return self.take_into_use(same.id.as_str()).await;
        }
        self.add(Some(name), &snapshot, Source::Image).await
    }

    /// `name` comes from [`parse_name`], and is taken from any template that has it.
    pub async fn add(&self, name: Option<String>, snapshot: &Snapshot, source: Source) -> Result<Template> {
        let id = self.store.put_manifest(snapshot)?;
        let (shape, added, names) = (snapshot.shape, snapshot.added, name.into_iter().collect());
        let template =
            Template { snapshot: id.clone(), id, shape, source, created_at: Timestamp::now(), added, names };
        let Self { catalog, store, .. } = self.clone();
        self.whole(async move {
            store.put_root(&template.id, &template.root())?;
            for loser in catalog.add_template(&template).await? {
                catalog
                    .template(&loser)
                    .await?
                    .iter()
                    .try_for_each(|loser| store.put_root(&loser.id, &loser.root()))?;
            }
            Ok(template)
        })
        .await
    }

    async fn remove(&self, template: Template) -> Result<()> {
        let Self { catalog, store, .. } = self.clone();
        self.whole(async move {
            store.put_root(&template.id, &template.root().ended())?;
            Ok(catalog.delete_template(&template.id).await?)
        })
        .await
    }

    /// Changes the catalog and the store together, even if the caller hangs up.
    async fn whole<T: Send + 'static>(
        &self,
        change: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        let only_one = self.writing.clone().lock_owned().await;
        tokio::spawn(async move { (change.await, only_one).0 }).await.map_err(io::Error::other)?
    }
}

/// Runs the store's work off the runtime's threads.
async fn blocking<T: Send + 'static, E: Send + 'static>(
    work: impl FnOnce() -> std::result::Result<T, E> + Send + 'static,
) -> Result<T>
where
    Error: From<E>,
{
    Ok(tokio::task::spawn_blocking(work).await.map_err(io::Error::other)??)
}
