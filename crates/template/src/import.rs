//! Getting images' layers into the store, each once, from registries or from uploads.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::Project;
use aenv_image::{
    Converter, Credentials, Digest, ForeignBlobs, Overlaybd, Recipe, Reference, Registries, Registry,
};
use aenv_store::{Foreign, Id, Image, ImageLayer, InUse};
use aenv_volume::{DRIVE_SIZE, Volumes};
use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::{Error, Logins, Result, Storage, Templates, blocking};

const LONGEST_SILENCE: Duration = Duration::from_secs(60);
const DOWNLOAD_ATTEMPTS: u32 = 3;

pub struct Importer {
    converter: Converter,
    registries: Registries,
    logins: Logins,
    templates: Templates,
    foreign: Arc<ForeignBlobs>,
    volumes: Arc<Volumes>,
    /// Each conversion keeps a CPU busy and its layer's tree in memory.
    conversions: Arc<Semaphore>,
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
        volumes: Arc<Volumes>,
    ) -> io::Result<Self> {
        let conversions =
            Arc::new(Semaphore::new(std::thread::available_parallelism().map_or(1, usize::from).max(4)));
        let foreign = Arc::new(ForeignBlobs::new(registries.clone())?);
        Ok(Self {
            converter,
            registries,
            logins,
            templates,
            foreign,
            volumes,
            conversions,
            gates: InUse::default(),
        })
    }

    pub fn of(self: &Arc<Self>, project: &Project) -> ProjectImporter {
        let converter = self.converter.owned_by(project.salt());
        let storage = self.templates.of(project).storage();
        ProjectImporter { all: self.clone(), converter, project: project.clone(), storage }
    }
}

impl ProjectImporter {
    /// Converts an image's layers, in parallel, straight from its registry.
    pub async fn pull(&self, reference: Reference, credentials: Option<Credentials>) -> Result<Image> {
        self.storage.check().await?;
        let registry = self.all.registries.open(reference.clone(), credentials.clone())?;
        let recipe = registry.recipe().await?;
        if let Some(Overlaybd { blobs, filesystem }) = recipe.overlaybd {
            let owner = self.project.salt().map(Into::into);
            let foreign = Foreign { repository: reference.repository(), blobs, filesystem, owner };
            if let Some(credentials) = &credentials {
                self.all.logins.keep(&foreign, credentials).await?;
            }
            return Ok(Image {
                layers: vec![self.inspect(foreign).await?],
                defaults: recipe.config.defaults(),
                start: None,
            });
        }
        futures_util::future::try_join_all(
            recipe.layers.iter().map(|digest| self.download(&registry, digest)),
        )
        .await?;
        self.assemble(recipe).await
    }

    pub async fn has_layer(&self, digest: &Digest) -> Result<bool> {
        let (converter, digest) = (self.converter.clone(), digest.clone());
        blocking(move || converter.has(&digest)).await
    }

    pub async fn upload_layer(&self, digest: &Digest, blob: impl Blob) -> Result<()> {
        let Some(only_one) = self.claim(digest).await? else {
            // Or the sender would see a broken connection.
            return Ok(blob.try_for_each(async |_| Ok(())).await?);
        };
        let job = self.conversion(digest, reader(blob)).await?;
        self.work((self.turn().await?, only_one), job).await
    }

    /// Makes an image of layers that were pulled or uploaded.
    pub async fn assemble(&self, recipe: Recipe) -> Result<Image> {
        self.storage.check().await?;
        self.work(self.turn().await?, move |converter| converter.assemble(&recipe)).await
    }

    /// Reads only each blob's index, which proves that it can be run and gives the filesystem's size.
    async fn inspect(&self, foreign: Foreign) -> Result<ImageLayer> {
        let blobs_in = self.all.foreign.clone();
        self.work(self.turn().await?, move |converter| {
            let unfit = |cause: &dyn std::fmt::Display| {
                aenv_image::Error::Invalid(format!("the image cannot run from its registry: {cause}"))
            };
            let mut size = 0;
            for file in blobs_in.files(&converter.reader()?, &foreign)? {
                size = Some(file.layer().map_err(|error| unfit(&error))?.disk_size())
                    .filter(|own| *own > 0)
                    .unwrap_or(size);
            }
            if !(1..=DRIVE_SIZE).contains(&size) {
                return Err(unfit(&"its disk is empty, or over the limit of 1 TiB"));
            }
            let digests: Vec<_> = foreign.blobs.iter().map(|blob| blob.digest.as_bytes()).collect();
            Ok(ImageLayer {
                id: Id::derived_for(foreign.owner.as_deref(), &digests),
                size,
                foreign: Some(foreign),
                added: None,
            })
        })
        .await
    }

    async fn download(&self, registry: &Registry, digest: &Digest) -> Result<()> {
        let mut attempts = 0;
        while let Some(only_one) = self.claim(digest).await? {
            let turn = self.turn().await?;
            let broke = Arc::new(std::sync::OnceLock::new());
            let witness = broke.clone();
            let blob = registry.layer(digest).await?.bytes_stream().inspect_err(move |_| _ = witness.set(()));
            let job = self.conversion(digest, reader(blob.map_err(io::Error::other))).await?;
            attempts += 1;
            match self.work((turn, only_one), job).await {
                Err(error) if broke.get().is_some() && attempts < DOWNLOAD_ATTEMPTS => {
                    tracing::warn!("trying again: {error}")
                }
                outcome => return outcome,
            }
        }
        Ok(())
    }

    /// The job that converts a layer under the project's quota.
    async fn conversion<R: io::Read>(
        &self,
        digest: &Digest,
        blob: R,
    ) -> Result<impl FnOnce(&Converter) -> aenv_image::Result<()> + use<R>> {
        let allowance = self.storage.check().await?;
        let (digest, volumes) = (digest.clone(), self.all.volumes.clone());
        Ok(move |converter: &Converter| allowance.convert(converter, &digest, blob, || volumes.free_bytes()))
    }

    /// The right to convert a layer, unless that has been done by the time that it is this caller's turn.
    async fn claim(&self, digest: &Digest) -> Result<Option<OwnedMutexGuard<()>>> {
        let only_one = self.alone_with(format!("layer {digest}")).await;
        Ok((!self.has_layer(digest).await?).then_some(only_one))
    }

    pub(crate) async fn alone_with(&self, subject: String) -> OwnedMutexGuard<()> {
        self.all.gates.get_or((self.project.clone(), subject), Arc::default).lock_owned().await
    }

    async fn turn(&self) -> Result<OwnedSemaphorePermit> {
        let turn = self.all.conversions.clone().acquire_owned().await.map_err(io::Error::other)?;
        self.all.volumes.wait_for_room().await.map(|()| turn).map_err(Error::Io)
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
        blocking(job).await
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
