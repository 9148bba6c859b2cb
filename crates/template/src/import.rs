//! Getting images' layers into the store, each once, from registries or from uploads.
//!
//! A layer is received whole before it is converted, and receiving takes nothing that another import could wait for.
//! The [`Converter`] shares the CPUs and the memory between projects.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use aenv_image::{
    Converter, Credentials, Digest, Overlaybd, Recipe, Reference, Registries, Registry, RegistryBlobs,
};
use aenv_storaged::{DRIVE_SIZE, StorageClient};
use aenv_sync::InUse;
use aenv_types::{Id, Image, ImageLayer, Project, RegistryImage};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, oneshot};

use crate::spool::{Blob, Spool};
use crate::{Error, Logins, Result, Storage, Templates};

const DOWNLOAD_ATTEMPTS: u32 = 3;
/// Layers of one image that are pulled at once.
const MAX_DOWNLOADS: usize = 8;
/// How many threads a project may use for each kind of [`Job`].
const MAX_THREADS: usize = 16;

/// The kinds are counted apart, so that a project's slow registry does not hold up its conversions.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Job {
    LookUp,
    Convert,
    Assemble,
    Inspect,
}

pub struct Importer {
    converter: Converter,
    registries: Registries,
    logins: Logins,
    templates: Templates,
    registry_blobs: Arc<RegistryBlobs>,
    volumes: Arc<StorageClient>,
    threads: InUse<(Project, Job), Semaphore>,
    /// The bytes of each project's layers that are arriving, or wait to be converted.
    spooled: InUse<Project, AtomicU64>,
    /// Lets imports that share a layer convert it once, and creates that share an image pull it once.
    gates: InUse<(Project, String), Mutex<()>>,
}

/// Imports for one project, which has only the layers and the logins that it has brought itself.
#[derive(Clone)]
pub struct ProjectImporter {
    all: Arc<Importer>,
    converter: Converter,
    project: Project,
    storage: Storage,
}

impl Importer {
    pub fn new(
        converter: Converter,
        registries: Registries,
        logins: Logins,
        templates: Templates,
        volumes: Arc<StorageClient>,
    ) -> io::Result<Self> {
        Ok(Self {
            registry_blobs: Arc::new(RegistryBlobs::new(registries.clone())?),
            converter,
            registries,
            logins,
            templates,
            volumes,
            threads: InUse::default(),
            spooled: InUse::default(),
            gates: InUse::default(),
        })
    }

    pub fn of(self: &Arc<Self>, project: &Project) -> ProjectImporter {
        let converter = self.converter.owned_by(project.salt());
        let storage = self.templates.storage(project);
        ProjectImporter { all: self.clone(), converter, project: project.clone(), storage }
    }
}

impl ProjectImporter {
    /// Downloads and converts an image's layers, several at a time.
    pub async fn pull(&self, reference: Reference, credentials: Option<Credentials>) -> Result<Image> {
        self.storage.check().await?;
        let registry = self.all.registries.open(reference.clone(), credentials.clone())?;
        let recipe = registry.recipe().await?;
        if let Some(Overlaybd { blobs, filesystem }) = recipe.overlaybd {
            let owner = self.project.salt().map(Into::into);
            let registry_image =
                RegistryImage { repository: reference.repository(), blobs, filesystem, owner };
            if let Some(credentials) = &credentials {
                self.all.logins.keep(&registry_image, credentials).await?;
            }
            let layers = vec![self.inspect(registry_image).await?];
            return Ok(Image { layers, defaults: recipe.config.defaults(), start: None });
        }
        let download = |digest| self.download(&registry, &reference.registry, digest);
        let downloads: Vec<_> = recipe.layers.iter().map(download).collect();
        stream::iter(downloads).buffer_unordered(MAX_DOWNLOADS).try_collect::<()>().await?;
        self.assemble(recipe).await
    }

    pub async fn has_layer(&self, digest: &Digest) -> Result<bool> {
        let digest = digest.clone();
        self.work(Job::LookUp, move |converter| converter.has(&digest)).await
    }

    pub async fn upload_layer(&self, digest: &Digest, blob: impl Blob) -> Result<()> {
        if self.has_layer(digest).await? {
            // The body is read anyway, or the sender would see a broken connection.
            return Ok(blob.try_for_each(async |_| Ok(())).await?);
        }
        self.convert(digest, self.receive(blob).await?).await
    }

    /// Makes an image of layers that were pulled or uploaded.
    pub async fn assemble(&self, recipe: Recipe) -> Result<Image> {
        self.storage.check().await?;
        self.work(Job::Assemble, move |converter| converter.assemble(&recipe)).await
    }

    /// Reads only each blob's index, which proves that it can be run and gives the filesystem's size.
    async fn inspect(&self, registry_image: RegistryImage) -> Result<ImageLayer> {
        let all = self.all.clone();
        self.work(Job::Inspect, move |converter| {
            let unfit = |cause: &dyn std::fmt::Display| {
                aenv_image::Error::Invalid(format!("the image cannot run from its registry: {cause}"))
            };
            let mut size = 0;
            for file in all.registry_blobs.files(&converter.reader()?, &registry_image)? {
                let own = file.layer().map_err(|error| unfit(&error))?.disk_size();
                size = if own > 0 { own } else { size };
            }
            if !(1..=DRIVE_SIZE).contains(&size) {
                return Err(unfit(&"its disk is empty, or over the limit of 1 TiB"));
            }
            let digests: Vec<_> = registry_image.blobs.iter().map(|blob| blob.digest.as_bytes()).collect();
            let id = Id::derived_for(registry_image.owner.as_deref(), &digests).into();
            Ok(ImageLayer { id, size, registry_image: Some(registry_image), added: None })
        })
        .await
    }

    async fn download(&self, registry: &Registry, host: &str, digest: &Digest) -> Result<()> {
        // The host is in the subject, so that a slow registry does not hold up a pull of the same layer from another.
        let _only_one = self.lock(format!("download {host} {digest}")).await;
        let mut attempts = 0;
        while !self.has_layer(digest).await? {
            attempts += 1;
            let blob = registry.layer(digest).await?.bytes_stream().map_err(io::Error::other);
            match self.receive(blob).await {
                Err(error @ Error::Image(aenv_image::Error::Registry(_))) if attempts < DOWNLOAD_ATTEMPTS => {
                    tracing::warn!("trying again: {error}")
                }
                file => return self.convert(digest, file?).await,
            }
        }
        Ok(())
    }

    async fn receive(&self, blob: impl Blob) -> Result<Spool> {
        let total = self.all.spooled.get_or(self.project.clone(), Arc::default);
        let allowance = self.storage.check().await?;
        Spool::receive(blob, self.converter.scratch_file()?, total, &allowance).await
    }

    /// Does nothing if another import has brought the layer meanwhile.
    async fn convert(&self, digest: &Digest, blob: Spool) -> Result<()> {
        let only_one = self.lock(format!("layer {digest}")).await;
        if self.has_layer(digest).await? {
            return Ok(());
        }
        let allowance = self.storage.check().await?;
        let digest = digest.clone();
        // The job goes on if its caller hangs up, so it is the job that keeps the lock.
        self.work(Job::Convert, move |converter| {
            let _only_one = only_one;
            Ok(allowance.convert(converter, &digest, blob))
        })
        .await?
    }

    /// Keeps the project's other imports from working on `subject`.
    pub(crate) async fn lock(&self, subject: String) -> OwnedMutexGuard<()> {
        self.all.gates.get_or((self.project.clone(), subject), Arc::default).lock_owned().await
    }

    /// A job may block for long, so it gets a thread of its own: all projects share the runtime's pool.
    async fn work<T: Send + 'static>(
        &self,
        kind: Job,
        job: impl FnOnce(&Converter) -> aenv_image::Result<T> + Send + 'static,
    ) -> Result<T> {
        let threads =
            self.all.threads.get_or((self.project.clone(), kind), || Semaphore::new(MAX_THREADS).into());
        let permit = threads.acquire_owned().await.map_err(io::Error::other)?;
        if matches!(kind, Job::Convert | Job::Assemble) {
            self.all.volumes.wait_for_room().await?;
        }
        let converter = self.converter.clone();
        let runtime = tokio::runtime::Handle::current();
        let (sender, outcome) = oneshot::channel();
        std::thread::Builder::new().name("import".into()).spawn(move || {
            let _held = (permit, runtime.enter());
            let _ = sender.send(job(&converter));
        })?;
        Ok(outcome.await.map_err(|_| io::Error::other("an import crashed: see the server's log"))??)
    }
}
