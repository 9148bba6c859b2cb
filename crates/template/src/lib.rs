//! Templates: named snapshots, made from images or from sandboxes.

mod name;

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_catalog::{Catalog, Source, Template};
use aenv_image::{Converter, Credentials, Digest, Recipe, Reference, Registry};
use aenv_store::{Id, Shape, Shelf, Snapshot, Store};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use jiff::Timestamp;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_util::io::{StreamReader, SyncIoBridge};

pub use crate::name::parse_name;

const LONGEST_SILENCE: Duration = Duration::from_secs(60);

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

pub struct Templates {
    catalog: Catalog,
    store: Store,
    converter: Converter,
    plain_http_hosts: Vec<String>,
    /// Each conversion keeps a CPU busy and its layer's tree in memory.
    conversions: Arc<Semaphore>,
    /// Lets pulls that share a layer download it once.
    downloads: Mutex<HashMap<Digest, Weak<tokio::sync::Mutex<()>>>>,
}

impl Templates {
    pub fn new(catalog: Catalog, store: Store, converter: Converter, plain_http_hosts: Vec<String>) -> Self {
        let conversions = Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).max(4));
        Self {
            catalog,
            store,
            converter,
            plain_http_hosts,
            conversions: Arc::new(conversions),
            downloads: Mutex::default(),
        }
    }

    pub async fn find(&self, id_or_name: &str) -> Result<Template> {
        for spelling in name::spellings(id_or_name) {
            if let Some(template) = self.catalog.template(&spelling).await? {
                return Ok(template);
            }
        }
        Err(Error::NotFound(id_or_name.into()))
    }

    pub async fn list(&self) -> Result<Vec<Template>> {
        Ok(self.catalog.templates().await?)
    }

    /// Sandboxes made from it are not affected.
    pub async fn delete(&self, id_or_name: &str) -> Result<()> {
        Ok(self.catalog.delete_template(&self.find(id_or_name).await?.id).await?)
    }

    /// Converts an image's layers, in parallel, straight from its registry.
    pub async fn pull(&self, reference: Reference, credentials: Option<Credentials>) -> Result<Recipe> {
        let registry = Registry::new(reference, credentials, &self.plain_http_hosts)?;
        let recipe = registry.recipe().await?;
        futures_util::future::try_join_all(
            recipe.layers.iter().map(|digest| self.download(&registry, digest)),
        )
        .await?;
        Ok(recipe)
    }

    pub fn has_layer(&self, digest: &Digest) -> bool {
        self.converter.has(digest)
    }

    pub async fn upload_layer(&self, digest: &Digest, blob: impl Blob) -> Result<()> {
        let (digest, blob) = (digest.clone(), reader(blob));
        self.work(self.turn().await?, move |converter| converter.convert(&digest, blob)).await
    }

    /// Makes a template of layers that were pulled or uploaded. `name` comes from [`parse_name`].
    pub async fn add_image(&self, name: String, recipe: Recipe, shape: Shape) -> Result<Template> {
        let image = self.work(self.turn().await?, move |converter| converter.assemble(&recipe)).await?;
        let snapshot = Snapshot { shape, image, ..Snapshot::default() };
        match self.catalog.template(&name).await? {
            Some(same)
                if self
                    .store
                    .document::<Snapshot>(Shelf::Manifests, &same.snapshot)
                    .is_ok_and(|old| old == snapshot) =>
            {
                Ok(same)
            }
            _ => self.add(Some(name), &snapshot, Source::Image).await,
        }
    }

    /// `name` comes from [`parse_name`], and is taken from any template that has it.
    pub async fn add(&self, name: Option<String>, snapshot: &Snapshot, source: Source) -> Result<Template> {
        let (id, names) = (Id::random(), name.into_iter().collect());
        self.store.put_document(Shelf::Manifests, &id, snapshot)?;
        let template = Template {
            snapshot: id.clone(),
            id,
            shape: snapshot.shape,
            source,
            created_at: Timestamp::now(),
            names,
        };
        self.catalog.add_template(&template).await?;
        Ok(template)
    }

    async fn download(&self, registry: &Registry, digest: &Digest) -> Result<()> {
        let gate = {
            let mut downloads = self.downloads.lock().expect("no holder panics");
            downloads.retain(|_, gate| gate.strong_count() > 0);
            let gate = downloads.get(digest).and_then(Weak::upgrade).unwrap_or_default();
            downloads.insert(digest.clone(), Arc::downgrade(&gate));
            gate
        };
        let only_one = gate.lock_owned().await;
        if self.has_layer(digest) {
            return Ok(());
        }
        let turn = self.turn().await?;
        let blob = reader(registry.layer(digest).await?.bytes_stream().map_err(io::Error::other));
        let digest = digest.clone();
        self.work((turn, only_one), move |converter| converter.convert(&digest, blob)).await
    }

    async fn turn(&self) -> Result<OwnedSemaphorePermit> {
        Ok(self.conversions.clone().acquire_owned().await.map_err(io::Error::other)?)
    }

    /// The job goes on if its caller hangs up, so it is the job that keeps what is `held`.
    async fn work<T: Send + 'static>(
        &self,
        held: impl Send + 'static,
        job: impl FnOnce(&Converter) -> aenv_image::Result<T> + Send + 'static,
    ) -> Result<T> {
        let converter = self.converter.clone();
        let job = move || {
            let _held = held;
            job(&converter)
        };
        Ok(tokio::task::spawn_blocking(job).await.map_err(io::Error::other)??)
    }
}

/// Fails if the sender stalls, or it would keep its turn for ever.
fn reader(blob: impl Blob) -> impl io::Read + Send + 'static {
    let chunks = futures_util::stream::try_unfold(Box::pin(blob), |mut blob| async move {
        let chunk = tokio::time::timeout(LONGEST_SILENCE, blob.try_next()).await??;
        io::Result::Ok(chunk.map(|chunk| (chunk, blob)))
    });
    SyncIoBridge::new(StreamReader::new(Box::pin(chunks)))
}

/// An OCI layer's bytes as they arrive.
pub trait Blob: Stream<Item = io::Result<Bytes>> + Send + 'static {}

impl<T: Stream<Item = io::Result<Bytes>> + Send + 'static> Blob for T {}
