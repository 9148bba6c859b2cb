//! Templates: named snapshots, made from images, from sandboxes or by builds.

mod family;
mod import;
mod logins;
mod name;
mod project_logins;
mod public;
mod records;
mod search;
mod spool;
mod storage;
mod tags;

use std::io;
use std::time::Duration;

use aenv_catalog::{Build, Demand, Excess, Hold, HoldKind, ProjectCatalog, TemplateQuery, Window};
use aenv_store::is_outage;
use aenv_sync::blocking;
use aenv_types::{
    Descent, FollowedTag, Id, Image, NetworkRules, NodeId, Project, Sandbox, Shape, Snapshot, Source,
    Template, TemplateId,
};
use jiff::Timestamp;

pub use crate::family::Family;
pub use crate::import::{Importer, ProjectImporter};
pub use crate::logins::Logins;
pub use crate::name::{DEFAULT_TAG, as_uuid, parse_name, parse_uuid, split_name, tagged_names};
pub use crate::project_logins::ProjectLogins;
pub use crate::records::Templates;
use crate::search::Search;
use crate::storage::UNCLAIMED_LIFETIME;
pub use crate::storage::{Allowance, DiskShortage, Storage};

/// How long garbage collection spares what nothing needs any more. No create or pull takes this long.
pub const GC_GRACE: Duration = Duration::from_secs(3600);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("template {0:?} was not found: make it with `{remedy}`, or see `aenv template list`",
        remedy = if .0 == "base" { "aenv template base" } else { "aenv pull` or `aenv build" })]
    NotFound(String),
    #[error("template {0:?} was not found, and no image of that name was pulled: {1}")]
    NotPulled(String, aenv_image::Error),
    #[error("{0}")]
    InvalidName(String),
    #[error("{0}: delete some, or have it raised with `aenv quota set`")]
    OverQuota(Excess),
    #[error(transparent)]
    DiskShortage(#[from] DiskShortage),
    #[error("template {0} is not in the store yet, and only the node {1} has it: try again")]
    NotYetStored(TemplateId, NodeId),
    #[error(
        "template {0} never reached the store, and its node {1} is gone: start that node, or make it anew"
    )]
    Stranded(TemplateId, NodeId),
    #[error(transparent)]
    Image(#[from] aenv_image::Error),
    #[error(transparent)]
    Catalog(#[from] aenv_catalog::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

/// One project's templates. Other projects' templates do not exist to it, unless they are public.
#[derive(Clone)]
pub struct ProjectTemplates {
    all: Templates,
    catalog: ProjectCatalog,
    storage: Storage,
}

impl Templates {
    pub fn of(&self, project: &Project) -> ProjectTemplates {
        let storage = self.storage(project);
        ProjectTemplates { all: self.clone(), catalog: storage.catalog.clone(), storage }
    }
}

impl ProjectTemplates {
    pub async fn find(&self, id_or_name: &str) -> Result<Template> {
        self.look_up(id_or_name).await?.ok_or_else(|| Error::NotFound(id_or_name.into()))
    }

    pub async fn look_up(&self, id_or_name: &str) -> Result<Option<Template>> {
        let search = [Search::new(self.catalog.project(), id_or_name)];
        Ok(search[0].best_of(&self.candidates(&search).await?).map(|found| found.template.clone()))
    }

    /// Finds a template, postpones its expiry, and waits until this node can read it.
    pub async fn take_into_use(&self, id_or_name: &str) -> Result<Template> {
        let template = self.find_usable(id_or_name).await?;
        self.all.of(&template.project).catalog.note_template_use(&template.id).await?;
        self.wait_until_readable(&template).await.map(|()| template)
    }

    pub async fn list(&self, query: TemplateQuery) -> Result<Vec<Template>> {
        Ok(self.catalog.templates(query).await?)
    }

    /// Whether the template would survive the loss of this host.
    pub fn is_durable(&self, template: &Template) -> bool {
        template.staged_on.is_none() && self.storage.store.is_durable(&template.snapshot)
    }

    pub async fn manifest(&self, template: &Template) -> Result<Snapshot> {
        self.wait_until_readable(template).await?;
        let store = self.storage.store.clone();
        let id = template.snapshot.clone();
        Ok(blocking(move || store.manifest(&id)).await?)
    }

    /// Deletes a template. A built template's name without a tag deletes all of its builds. Sandboxes are not affected.
    pub async fn delete(&self, id_or_name: &str) -> Result<()> {
        let Family { member, .. } = self.family(id_or_name).await?;
        match member.family() {
            Some(family) if family == name::normalize(id_or_name) => self.delete_builds_of(family).await,
            _ => self.remove(self.find(id_or_name).await?).await,
        }
    }

    /// `name` comes from [`parse_name`]. If it already names an identical template, that one is returned.
    pub async fn add_image(&self, name: String, image: Image, shape: Shape) -> Result<Template> {
        self.add_followed(name, Snapshot { shape, image, ..Snapshot::default() }, None).await
    }

    async fn add_followed(
        &self,
        name: String,
        snapshot: Snapshot,
        followed: Option<FollowedTag>,
    ) -> Result<Template> {
        if let Some(same) = self.catalog.template(&name).await?
            && same.followed == followed
            && self.manifest(&same).await.is_ok_and(|old| old == snapshot)
        {
            return self.take_into_use(same.id.as_str()).await;
        }
        let template = self.describe(&snapshot, Source::Image)?;
        self.admit(Template { names: vec![name], followed, ..template }, &snapshot).await
    }

    /// `name` comes from [`parse_name`], and is taken from any template that has it.
    pub async fn add_snapshot(
        &self,
        name: Option<String>,
        snapshot: &Snapshot,
        of: &Sandbox,
        lifetime: Option<Duration>,
    ) -> Result<Template> {
        let template = self.describe_snapshot(snapshot, of).await?;
        let expires_at = lifetime.and_then(|time| template.created_at.checked_add(time).ok());
        self.admit(Template { names: name.into_iter().collect(), expires_at, ..template }, snapshot).await
    }

    /// The template gets the build's ID and names.
    pub async fn add_build(
        &self,
        build: &Build,
        snapshot: &Snapshot,
        network: Option<Box<NetworkRules>>,
    ) -> Result<Template> {
        let template = self.describe(snapshot, Source::Build { family: build.family.clone() })?;
        let template = Template {
            id: build.id.clone(),
            names: build.names.clone(),
            network,
            size: build.size,
            ..template
        };
        self.admit(template, snapshot).await
    }

    async fn admit(&self, template: Template, snapshot: &Snapshot) -> Result<Template> {
        let reservation =
            self.catalog.reserve(&template.id, Demand::Template).await?.map_err(Error::OverQuota)?;
        self.storage.admit(&self.hold_on(&template, snapshot).await?).await?;
        self.record(template, Some(reservation)).await
    }

    /// Keeps what a lost sandbox had stored, whatever the quota.
    pub async fn rescue(&self, snapshot: &Snapshot, sandbox: &Sandbox) -> Result<Template> {
        let template = self.describe_snapshot(snapshot, sandbox).await?;
        self.catalog.hold(&self.hold_on(&template, snapshot).await?).await?;
        self.record(template, None).await
    }

    /// Adds to the project's stored bytes the templates that are not counted yet, such as those that a reindex restored.
    pub async fn count_older_templates(&self) -> Result<()> {
        for id in self.catalog.uncounted_templates().await? {
            let Some(template) = self.catalog.template(id.as_str()).await? else { continue };
            match self.manifest(&template).await {
                Ok(snapshot) => self.catalog.hold(&self.hold_on(&template, &snapshot).await?).await?,
                Err(Error::Io(error)) if is_outage(&error) => return Err(error.into()),
                Err(error) => {
                    tracing::warn!("the template {id} is left out of its project's storage: {error}")
                }
            }
            self.catalog.attach_hold(&id).await?;
        }
        Ok(())
    }

    async fn hold_on(&self, template: &Template, snapshot: &Snapshot) -> Result<Hold> {
        self.storage.hold_on(&template.id, HoldKind::Template, snapshot, UNCLAIMED_LIFETIME).await
    }

    /// The snapshot's parent is the last snapshot that the sandbox took or was rolled back to, or else the sandbox.
    async fn describe_snapshot(&self, snapshot: &Snapshot, sandbox: &Sandbox) -> Result<Template> {
        let newest = TemplateQuery {
            sandbox: Some(sandbox.id.to_string()),
            window: Window::newest(1),
            ..Default::default()
        };
        let taken = self.list(newest).await?.pop().map(|template| (template.created_at, template.id));
        let last = taken.into_iter().chain(sandbox.rolled_back.clone()).max_by_key(|(time, _)| *time);
        Ok(Template {
            descent: Some(Descent {
                parent: last.map_or(sandbox.id.clone().into(), |(_, id)| id.into()),
                ..sandbox.descent()
            }),
            base: Some(sandbox.settings.template.clone()),
            network: NetworkRules::of(&sandbox.settings),
            metadata: sandbox.settings.metadata.clone(),
            removed_services: sandbox.settings.removed_services.clone(),
            service_env: sandbox.settings.service_env.clone(),
            service_names: sandbox.settings.service_names.clone(),
            size: sandbox.settings.size,
            ..self.describe(snapshot, Source::Sandbox(sandbox.id.clone()))?
        })
    }

    /// Stages the manifest, and returns the record of a template for it.
    fn describe(&self, snapshot: &Snapshot, source: Source) -> Result<Template> {
        let manifest = self.storage.store.put_manifest(snapshot)?;
        Ok(Template {
            id: Id::from(manifest.clone()).into(),
            project: self.catalog.project().clone(),
            snapshot: manifest,
            shape: snapshot.shape,
            source,
            created_at: Timestamp::now(),
            added: snapshot.added,
            descent: None,
            base: None,
            network: None,
            metadata: Default::default(),
            removed_services: Vec::new(),
            service_env: Default::default(),
            service_names: Default::default(),
            size: None,
            followed: None,
            expires_at: None,
            names: Vec::new(),
            staged_on: None,
        })
    }

    /// Fails if the quota has no room for another template, so that a caller can skip long work.
    pub async fn check_quota(&self) -> Result<()> {
        match self.catalog.excess(Demand::Template).await? {
            Some(excess) => Err(Error::OverQuota(excess)),
            None => self.storage.check().await.map(drop),
        }
    }

    pub async fn count_builds(&self, family: &str) -> Result<i64> {
        Ok(self.catalog.count_templates_of(family).await?)
    }

    pub async fn tags(&self, family: &str) -> Result<Vec<(String, Template)>> {
        let mut tags = Vec::new();
        for name in self.catalog.names_in(family).await? {
            if let (own, tag) = split_name(&name)
                && own == family
            {
                tags.extend(self.catalog.template(&name).await?.map(|template| (tag.into(), template)));
            }
        }
        Ok(tags)
    }

    pub async fn set_published(&self, family: &str, is_published: bool) -> Result<()> {
        Ok(self.catalog.set_published(family, is_published).await?)
    }

    pub async fn is_published(&self, family: &str) -> Result<bool> {
        Ok(self.catalog.is_published(family).await?)
    }
}
