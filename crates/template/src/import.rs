//! Getting images' layers into the store, each once, from registries or from uploads.
//!
//! A layer is received whole before it is converted, and receiving takes nothing that another import could wait for.
//! The [`Converter`] shares the CPUs and the memory between projects.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use aenv_image::{
    Converter, Digest, DocumentCache, Login, Overlaybd, Recipe, Reference, Registry, RegistryBlobs, has_host,
};
use aenv_storaged::{DRIVE_SIZE, StorageClient};
use aenv_sync::InUse;
use aenv_types::{FollowedTag, Id, Image, ImageLayer, Project, RegistryImage, Snapshot, Template};
use futures_util::{StreamExt, TryStreamExt, stream};
use tokio::sync::{Mutex, OwnedMutexGuard, Semaphore, oneshot};

use crate::name::{DEFAULT_TAG, parse_name, parse_uuid, split_name};
use crate::spool::{Blob, Spool, with_timeout};
use crate::tags::TagChecks;
use crate::{Error, Logins, ProjectLogins, ProjectTemplates, Result, Templates};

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
    logins: Logins,
    templates: Templates,
    registry_blobs: RegistryBlobs,
    documents: DocumentCache,
    tag_checks: TagChecks,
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
    templates: ProjectTemplates,
}

impl Importer {
    /// `tag_interval` is how often the tag of an image that was pulled on first use is checked.
    pub fn new(
        converter: Converter,
        logins: Logins,
        templates: Templates,
        volumes: Arc<StorageClient>,
        tag_interval: Option<Duration>,
    ) -> io::Result<Self> {
        Ok(Self {
            registry_blobs: RegistryBlobs::new(logins.registries.clone())?,
            documents: DocumentCache::default(),
            tag_checks: TagChecks::new(logins.catalog.clone(), tag_interval),
            converter,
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
        let templates = self.templates.of(project);
        ProjectImporter { all: self.clone(), converter, project: project.clone(), templates }
    }
}

impl ProjectImporter {
    pub fn logins(&self) -> ProjectLogins {
        self.all.logins.of(&self.project)
    }

    /// Like [`ProjectTemplates::take_into_use`], but if no template has that name and it is an image's reference,
    /// pulls the image and makes a template of that name.
    pub async fn take_or_pull(&self, name: &str) -> Result<Template> {
        let missing = match self.templates.take_into_use(name).await {
            Err(missing @ Error::NotFound(_)) => missing,
            outcome => return outcome.inspect(|template| self.follow_tag(template)),
        };
        let (Ok(reference), Ok(name)) = (name.parse(), parse_name(name)) else { return Err(missing) };
        // A missing tag of a built template must not pull an image of the same name.
        if !is_reference(&name) || !self.templates.latest_builds(split_name(&name).0, 1).await?.is_empty() {
            return Err(missing);
        }
        // Anyone can publish under such a name, and E2B's own templates are named alike.
        if name.contains('/') && !has_host(&name) {
            let remedy = format!("if it is one on Docker Hub, write docker.io/{name}");
            return Err(Error::NotPulled(name, aenv_image::Error::Invalid(remedy)));
        }
        // In a task of its own, so that a client that gives up and asks again finds the work done.
        let pulling = tokio::spawn(self.clone().pull_as(name.clone(), reference));
        match pulling.await.map_err(io::Error::other)? {
            // The name may have been meant as a template, so the error mentions both.
            Err(Error::Image(
                cause @ (aenv_image::Error::NotFound(_)
                | aenv_image::Error::Denied(_)
                | aenv_image::Error::Unavailable(_)
                | aenv_image::Error::Registry(_)),
            )) if !has_host(&name) => Err(Error::NotPulled(name, cause)),
            outcome => outcome,
        }
    }

    /// Like [`Self::take_or_pull`] for a template that has been found. It is the sandbox's record that postpones its expiry.
    pub async fn take_for_sandbox(&self, template: Template) -> Result<Template> {
        self.follow_tag(&template);
        self.all.templates.of(&template.project).wait_until_readable(&template).await.map(|()| template)
    }

    async fn pull_as(self, name: String, reference: Reference) -> Result<Template> {
        let _only_one = self.lock(format!("image {name}")).await;
        if self.templates.look_up(&name).await?.is_some() {
            return self.templates.take_into_use(&name).await;
        }
        self.templates.check_quota().await?;
        let (digest, image) = self.pull_with_digest(&reference, None).await?;
        let followed =
            (!reference.has_digest()).then(|| FollowedTag { name: name.clone(), digest: digest.to_string() });
        self.templates.add_followed(name, Snapshot { image, ..Snapshot::default() }, followed).await
    }

    /// If `template` was pulled on first use, this checks now and then whether its tag has moved. No create waits for that.
    fn follow_tag(&self, template: &Template) {
        let Some(tag) = self.all.tag_checks.due(template) else { return };
        let (owner, template) = (self.all.of(&template.project), template.clone());
        tokio::spawn(async move {
            if let Err(error) = owner.pull_if_moved(&template, &tag).await {
                tracing::warn!("{} stays as it was pulled: {error}", tag.name);
            }
        });
    }

    async fn pull_if_moved(&self, old: &Template, tag: &FollowedTag) -> Result<()> {
        let reference = tag.name.parse()?;
        let is_same = |digest: &Digest| digest.to_string() == tag.digest;
        if !self.all.tag_checks.take_turn(old, tag).await?
            || self.open(&reference, None).await?.digest().await?.as_ref().is_some_and(is_same)
        {
            return Ok(());
        }
        let (digest, image) = self.pull_with_digest(&reference, None).await?;
        // The user may have given the name to another template meanwhile.
        if !is_same(&digest) && self.templates.look_up(&tag.name).await?.is_some_and(|it| it.id == old.id) {
            let followed = FollowedTag { digest: digest.to_string(), ..tag.clone() };
            let snapshot = Snapshot { image, shape: old.shape, ..Snapshot::default() };
            self.templates.add_followed(tag.name.clone(), snapshot, Some(followed)).await?;
            tracing::info!("the tag {} has moved to {digest}, which new sandboxes get", tag.name);
        }
        Ok(())
    }

    async fn open(&self, reference: &Reference, login: Option<Login>) -> Result<Registry> {
        self.logins().copy(&reference.registry).await?;
        Ok(self.all.logins.registries.open(reference, self.project.salt(), login)?)
    }

    /// Downloads and converts an image's layers, several at a time.
    pub async fn pull(&self, reference: Reference, login: Option<Login>) -> Result<Image> {
        Ok(self.pull_with_digest(&reference, login).await?.1)
    }

    async fn pull_with_digest(&self, reference: &Reference, login: Option<Login>) -> Result<(Digest, Image)> {
        self.templates.storage.check().await?;
        let registry = self.open(reference, login.clone()).await?;
        let (digest, recipe) = registry.recipe(&self.all.documents).await?;
        if let Some(Overlaybd { blobs, filesystem }) = recipe.overlaybd {
            let owner = self.project.salt().map(Into::into);
            let registry_image =
                RegistryImage { repository: reference.repository(), blobs, filesystem, owner };
            if let Some(login) = &login {
                self.all.logins.keep(&registry_image, login).await?;
            }
            let layers = vec![self.inspect(registry_image).await?];
            return Ok((digest, Image { layers, defaults: recipe.config.defaults(), ..Image::default() }));
        }
        let download = |digest| self.download(&registry, &reference.registry, digest);
        let downloads: Vec<_> = recipe.layers.iter().map(download).collect();
        stream::iter(downloads).buffer_unordered(MAX_DOWNLOADS).try_collect::<()>().await?;
        Ok((digest, self.assemble(recipe).await?))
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
        self.convert(digest, self.receive(with_timeout(blob)).await?).await
    }

    /// Makes an image of layers that were pulled or uploaded.
    pub async fn assemble(&self, recipe: Recipe) -> Result<Image> {
        self.templates.storage.check().await?;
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
            Ok(ImageLayer {
                id,
                size,
                registry_image: Some(registry_image),
                added: None,
                kind: Default::default(),
            })
        })
        .await
    }

    async fn download(&self, registry: &Registry, host: &str, digest: &Digest) -> Result<()> {
        // The host is in the subject, so that a slow registry does not hold up a pull of the same layer from another.
        let _only_one = self.lock(format!("download {host} {digest}")).await;
        if self.has_layer(digest).await? {
            return Ok(());
        }
        self.convert(digest, self.receive(registry.layer(digest).map_err(io::Error::other)).await?).await
    }

    async fn receive(&self, blob: impl Blob) -> Result<Spool> {
        let total = self.all.spooled.get_or(self.project.clone(), Arc::default);
        let allowance = self.templates.storage.check().await?;
        Spool::receive(blob, self.converter.scratch_file()?, total, &allowance).await
    }

    /// Does nothing if another import has brought the layer meanwhile.
    async fn convert(&self, digest: &Digest, spool: Spool) -> Result<()> {
        let only_one = self.lock(format!("layer {digest}")).await;
        if self.has_layer(digest).await? {
            return Ok(());
        }
        let allowance = self.templates.storage.check().await?;
        let digest = digest.clone();
        // The job goes on if its caller hangs up, so it is the job that keeps the lock.
        self.work(Job::Convert, move |converter| {
            let _only_one = only_one;
            Ok(allowance.convert(converter, &digest, spool))
        })
        .await?
    }

    /// Keeps the project's other imports from working on `subject`.
    async fn lock(&self, subject: String) -> OwnedMutexGuard<()> {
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

/// A bare word does not count as a reference, because it is far more often a mistyped template.
fn is_reference(name: &str) -> bool {
    let (_, tag) = split_name(name);
    parse_uuid(tag).is_none() && (tag != DEFAULT_TAG || has_host(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_tag_a_digest_or_a_host_makes_a_name_a_reference() {
        for name in ["python:3.12", "team/app:v1", "example.com/app", "localhost:5000/app", "app@sha256:00"] {
            assert!(is_reference(name), "{name}");
        }
        for name in
            ["bsae", "team/app", "my.app", &format!("app:{}", crate::as_uuid(&aenv_types::Id::random()))]
        {
            assert!(!is_reference(name), "{name}");
        }
    }
}
