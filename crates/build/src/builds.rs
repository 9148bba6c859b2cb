//! A build's life: requested, started, and ended by success, failure, its client or the server's stop.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::{Build, Catalog, Line, Progress, Project, ProjectCatalog, Source};
use aenv_plan::Plan;
use aenv_sandbox::Node;
use aenv_store::{Id, Shape, Store};
use aenv_template::{
    DEFAULT_TAG, ProjectTemplates, Templates, parse_name, parse_uuid, split_name, tagged_names,
};
use anyhow::anyhow;
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cache::Cache;
use crate::job::Job;
use crate::steps::Steps;
use crate::work::Worker;
use crate::{BASE, Error, Log, ProjectUploads, Result, Uploads, lock, log};

const RECORDS_LAST: Duration = Duration::from_secs(30 * 24 * 3600);
/// Of one project. A build that was requested and never started stops counting after a day.
pub(crate) const MOST_UNFINISHED: i64 = 1000;
const UNFINISHED_COUNTS_FOR: Duration = Duration::from_secs(24 * 3600);
const INTERRUPTED: &str =
    "the server stopped during the build: build again, and its finished steps are cached";

pub struct Request {
    /// It may have a tag.
    pub name: String,
    pub tags: Vec<String>,
    pub shape: Shape,
    pub free_disk_mib: Option<u32>,
}

pub struct Builds {
    catalog: Catalog,
    store: Store,
    templates: Templates,
    uploads: Uploads,
    steps: Steps,
    /// Those under way, and what cancels each.
    jobs: Mutex<HashMap<(Project, Id), CancellationToken>>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

/// One project's builds, with its own uploads and its own cache of steps.
#[derive(Clone)]
pub struct ProjectBuilds {
    all: Arc<Builds>,
    catalog: ProjectCatalog,
    templates: ProjectTemplates,
}

impl Builds {
    pub async fn open(
        node: Arc<Node>,
        store: Store,
        catalog: Catalog,
        templates: Templates,
        uploads: Uploads,
    ) -> Result<Arc<Self>> {
        let tasks = TaskTracker::new();
        let steps =
            Steps::new(Worker { node, uploads: uploads.clone() }, Cache::new(store.clone()), tasks.clone());
        let (jobs, closing) = Default::default();
        let builds = Self { catalog, store, templates, uploads, steps, jobs, closing, tasks };
        builds.reconcile().await.map(|()| Arc::new(builds))
    }

    /// Ends the records that are this node's and have no job: an earlier server's, or a dead node's.
    pub async fn reconcile(&self) -> Result<()> {
        for build in self.catalog.unfinished_builds().await? {
            if !lock(&self.jobs).contains_key(&(build.project.clone(), build.id.clone())) {
                let template = self.templates.of(&build.project).look_up(build.id.as_str()).await?;
                self.end(build, template.map(drop).ok_or(anyhow!(INTERRUPTED))).await?;
            }
        }
        Ok(())
    }

    /// Interrupts every build, and waits until their VMs are gone.
    pub async fn shut_down(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub fn uploads(&self) -> &Uploads {
        &self.uploads
    }

    pub fn of(self: &Arc<Self>, project: &Project) -> ProjectBuilds {
        ProjectBuilds {
            all: self.clone(),
            catalog: self.catalog.of(project),
            templates: self.templates.of(project),
        }
    }

    async fn end(&self, build: Build, outcome: anyhow::Result<()>) -> Result<()> {
        let place = if let Progress::Building { place } = &build.progress { place } else { BASE }.to_owned();
        let progress = match outcome {
            Ok(()) => Progress::Ready,
            Err(error) => Progress::Failed { place, message: format!("{error:#}") },
        };
        Ok(self.catalog.put_build(&Build { progress, updated_at: Timestamp::now(), ..build }).await?)
    }
}

impl ProjectBuilds {
    pub fn uploads(&self) -> ProjectUploads {
        self.all.uploads.of(self.catalog.project())
    }

    /// Records a build, which then waits for [`Self::start`].
    pub async fn request(&self, Request { name, tags, shape, free_disk_mib }: Request) -> Result<Build> {
        let whole = parse_name(&name)?;
        let (family, tag) = split_name(&whole);
        let has_own_tag = tag != DEFAULT_TAG || whole.len() < name.trim().len();
        let own_tag = (has_own_tag || tags.is_empty()).then_some(tag);
        let tags: Vec<_> = own_tag.map(Into::into).into_iter().chain(tags).collect();
        let mut names = tagged_names(family, &tags)?;
        names.sort();
        names.dedup();

        let now = Timestamp::now();
        self.templates.check_quota().await?;
        if self.catalog.count_unfinished_builds(now - UNFINISHED_COUNTS_FOR).await? >= MOST_UNFINISHED {
            return Err(Error::TooMany);
        }
        let build = Build {
            id: Id::random(),
            project: self.catalog.project().clone(),
            family: parse_name(family)?,
            names,
            shape,
            free_disk_mib,
            progress: Progress::Waiting,
            created_at: now,
            updated_at: now,
            node: None,
        };
        self.all.catalog.forget_builds_before(now - RECORDS_LAST).await?;
        self.all.catalog.put_build(&build).await?;
        Ok(build)
    }

    /// Builds what `planner` comes up with. This does nothing unless the build waits, so a client may repeat it.
    pub async fn start<F>(&self, id: Id, planner: impl FnOnce(Log) -> F + Send + 'static) -> Result<()>
    where
        F: Future<Output = anyhow::Result<Plan>> + Send,
    {
        let stop = match lock(&self.all.jobs).entry(self.job(&id)) {
            Entry::Occupied(_) => return Ok(()),
            Entry::Vacant(entry) => entry.insert(self.all.closing.child_token()).clone(),
        };
        let (builds, (tell, claimed)) = (self.clone(), oneshot::channel());
        self.all.tasks.spawn(async move {
            let mut waiting = None;
            let _ = tell.send(builds.catalog.claim_build(&id).await.map(|build| waiting = build));
            if let Some(build) = waiting
                && let Err(error) = builds.conduct(build, planner, stop).await
            {
                tracing::error!("cannot keep the record of the build {id}: {error}");
            }
            lock(&builds.all.jobs).remove(&builds.job(&id));
        });
        Ok(claimed.await.map_err(std::io::Error::other)??)
    }

    /// A step that another build shares runs on.
    pub async fn cancel(&self, id: &Id) -> Result<()> {
        self.start(id.clone(), |_| std::future::pending()).await?;
        lock(&self.all.jobs).get(&self.job(id)).inspect(|stop| stop.cancel());
        Ok(())
    }

    /// By ID or UUID; or the latest under a name.
    pub async fn find(&self, id_or_name: &str) -> Result<Build> {
        let name = parse_name(id_or_name)?;
        if let Some(id) = parse_uuid(&name).or_else(|| name.clone().try_into().ok())
            && let Some(build) = self.catalog.build(&id).await?
        {
            return Ok(build);
        }
        let mut builds = self.of_family(split_name(&name).0).await?.into_iter();
        let latest = builds.rfind(|build| build.family == name || build.names.contains(&name));
        latest.ok_or_else(|| Error::NotFound(id_or_name.into()))
    }

    /// Oldest first.
    pub async fn of_family(&self, family: &str) -> Result<Vec<Build>> {
        Ok(self.catalog.builds_of(family).await?)
    }

    /// It is complete before the build's record says that it has ended.
    pub async fn log(&self, id: &Id, offset: u32, limit: u32) -> Result<Vec<Line>> {
        Ok(self.catalog.log(id, offset, limit).await?)
    }

    fn job(&self, id: &Id) -> (Project, Id) {
        (self.catalog.project().clone(), id.clone())
    }

    async fn conduct<F: Future<Output = anyhow::Result<Plan>>>(
        &self,
        mut build: Build,
        planner: impl FnOnce(Log) -> F,
        stop: CancellationToken,
    ) -> Result<()> {
        let ((log, notes), shape, free_disk_mib) = (log::open(), build.shape, build.free_disk_mib);
        let working = async move {
            log.enter(BASE);
            let job = async {
                let plan = planner(log.clone()).await?;
                let (steps, templates, force) = (&self.all.steps, &self.templates, plan.force);
                let project = self.catalog.project();
                Job { project, steps, templates, log: &log, shape, free_disk_mib, force }.run(plan).await
            };
            let why =
                || if self.all.closing.is_cancelled() { INTERRUPTED } else { "the build was cancelled" };
            stop.run_until_cancelled(job).await.unwrap_or_else(|| Err(anyhow!(why())))
        };
        let (snapshot, ()) = tokio::join!(working, notes.keep(&self.all.catalog, &mut build));

        let publishing = async {
            let source = Source::Build { family: build.family.clone() };
            self.templates.add_as(Some(build.id.clone()), build.names.clone(), &snapshot?, source).await?;
            // So that the next build finds these steps cached, on whichever node it runs.
            if self.all.catalog.is_shared() {
                let _ = self.all.store.flush(Duration::ZERO).await;
            }
            Ok(())
        };
        let outcome = publishing.await;
        self.all.end(build, outcome).await
    }
}
