//! The operations on builds: request, start, cancel, find and read the log.

use std::collections::{HashMap, HashSet};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::{Build, Catalog, DueJob, Line, Progress, ProjectCatalog, Window};
use aenv_machine::Machines;
use aenv_store::Store;
use aenv_sync::lock;
use aenv_template::{
    DEFAULT_TAG, ProjectTemplates, Templates, parse_name, parse_uuid, split_name, tagged_names,
};
use aenv_types::{BuildId, Project, Shape};
use jiff::Timestamp;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cache::Cache;
use crate::quota::Quotas;
use crate::runner::{Controls, MIN_RETRY_DELAY, Runner};
use crate::steps::Steps;
use crate::work::Worker;
use crate::{Error, Input, Planner, ProjectUploads, Result, Uploads};

const RECORD_LIFETIME: Duration = Duration::from_secs(30 * 24 * 3600);
/// How many unfinished builds a project may have. One that was requested and never started stops counting after a day.
pub(crate) const MAX_UNFINISHED: i64 = 1000;
const UNSTARTED_TIMEOUT: Duration = Duration::from_secs(24 * 3600);
/// How long a shutdown waits for the catalog.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Request {
    /// The template's name, which may have a tag.
    pub name: String,
    pub tags: Vec<String>,
    pub shape: Shape,
    /// See [`aenv_types::Template::size`].
    pub size: Option<aenv_types::Size>,
    pub free_disk_mib: Option<u32>,
}

/// The builds of all projects. The catalog says which of them this node runs, and each of those gets a task here.
pub struct Builds {
    runner: Runner,
    running: Mutex<HashMap<BuildId, Controls>>,
    /// Held while jobs are taken, so that none is taken twice, or after a shutdown has released them.
    taking: tokio::sync::Mutex<()>,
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
    /// The builds that the last server left go on after the first [`Self::reconcile`].
    pub fn open(
        machines: Arc<Machines>,
        store: Store,
        catalog: Catalog,
        templates: Templates,
        uploads: Uploads,
        planner: Box<dyn Planner>,
    ) -> Arc<Self> {
        let worker = Worker { machines, uploads: uploads.clone(), quotas: Quotas::new(catalog.clone()) };
        let steps = Steps::new(worker, Cache(store.clone()), templates.clone());
        Arc::new(Self {
            runner: Runner { catalog, store, templates, uploads, planner, steps },
            running: Mutex::default(),
            taking: Default::default(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Acts on the starts and cancels that reached another server: an earlier one of this node, or a node that has
    /// died or left. With nothing to do, this costs one query.
    pub async fn reconcile(self: &Arc<Self>) -> Result<()> {
        self.match_catalog(None).await
    }

    /// Leaves every build to the next server. This waits for neither a VM nor the store, and takes three seconds at
    /// most. Starts and cancels that come later are only recorded.
    pub async fn shut_down(self: &Arc<Self>) {
        self.closing.cancel();
        self.tasks.close();
        let this = self.clone();
        let releasing = tokio::spawn(async move {
            let _taking = this.taking.lock().await;
            if let Err(error) = this.runner.catalog.release_jobs().await {
                tracing::warn!("the next server will count a crash against each build: {error}");
            }
            // A task now only writes the rest of its log, or finishes publishing.
            this.tasks.wait().await;
        });
        let _ = timeout(SHUTDOWN_TIMEOUT, releasing).await;
    }

    /// After [`Self::shut_down`], returns when the builds' VMs are gone. That may wait for the store.
    pub async fn wait_for_vms(&self) {
        self.runner.steps.wait_until_idle().await;
    }

    pub fn uploads(&self) -> &Uploads {
        &self.runner.uploads
    }

    pub fn of(self: &Arc<Self>, project: &Project) -> ProjectBuilds {
        let Runner { catalog, templates, .. } = &self.runner;
        ProjectBuilds { all: self.clone(), catalog: catalog.of(project), templates: templates.of(project) }
    }

    /// Starts, cancels and abandons tasks until they match the catalog's jobs. With `only`, it looks at that build alone.
    async fn match_catalog(self: &Arc<Self>, only: Option<&BuildId>) -> Result<()> {
        let _taking = self.taking.lock().await;
        if self.closing.is_cancelled() {
            return Ok(());
        }
        let due = self.runner.catalog.due_jobs(only).await?;
        if only.is_none() {
            // Any other build has just ended, or went to another node while this one was cut off.
            let own: HashSet<_> = due.iter().map(|job| &job.build).collect();
            let running = lock(&self.running);
            running.iter().filter(|(id, _)| !own.contains(id)).for_each(|(_, task)| task.abandon.cancel());
        }
        for job in &due {
            let task = lock(&self.running).get(&job.build).cloned();
            match task {
                Some(task) if job.is_cancelled => task.cancel.cancel(),
                Some(_) => {}
                None => self.take(job).await?,
            }
        }
        Ok(())
    }

    async fn take(self: &Arc<Self>, job: &DueJob) -> Result<()> {
        let Some((build, state)) = self.runner.catalog.take_job(job).await? else { return Ok(()) };
        let controls = Controls { cancel: CancellationToken::new(), abandon: self.closing.child_token() };
        lock(&self.running).insert(build.id.clone(), controls.clone());
        let this = self.clone();
        self.tasks.spawn(async move {
            let id = build.id.clone();
            this.runner.run(build, state, &controls).await;
            lock(&this.running).remove(&id);
        });
        Ok(())
    }
}

impl ProjectBuilds {
    pub fn uploads(&self) -> ProjectUploads {
        self.all.uploads().of(self.catalog.project())
    }

    /// Records a build, which then waits for [`Self::start`].
    pub async fn request(
        &self,
        Request { name, tags, shape, size, free_disk_mib }: Request,
    ) -> Result<Build> {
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
        if self.catalog.count_unfinished_builds(now - UNSTARTED_TIMEOUT).await? >= MAX_UNFINISHED {
            return Err(Error::TooMany);
        }
        let build = Build {
            id: BuildId::random(),
            project: self.catalog.project().clone(),
            family: parse_name(family)?,
            names,
            shape,
            size,
            free_disk_mib,
            progress: Progress::Waiting,
            created_at: now,
            updated_at: now,
            node: None,
        };
        self.all.runner.catalog.forget_builds_before(now - RECORD_LIFETIME).await?;
        self.all.runner.catalog.put_build(&build).await?;
        Ok(build)
    }

    /// Starts a waiting build. It does nothing to any other, so a client may repeat the call.
    pub async fn start(&self, id: &BuildId, input: &Input) -> Result<()> {
        let input = input.encode().map_err(|error| Error::Invalid(format!("the plan is wrong: {error}")))?;
        let (catalog, build) = (self.catalog.clone(), id.clone());
        self.change_job(id, async move { catalog.add_job(&build, &input).await }).await
    }

    /// Cancels a build. A step that another build shares runs on.
    pub async fn cancel(&self, id: &BuildId) -> Result<()> {
        let (catalog, build) = (self.catalog.clone(), id.clone());
        self.change_job(id, async move { catalog.cancel_job(&build).await }).await
    }

    /// Finds a build by its ID or UUID, or else the latest build under a name.
    pub async fn find(&self, id_or_name: &str) -> Result<Build> {
        let name = parse_name(id_or_name)?;
        if let Some(id) = parse_uuid(&name).or_else(|| name.clone().try_into().ok())
            && let Some(build) = self.catalog.build(&id.into()).await?
        {
            return Ok(build);
        }
        let mut builds = self.of_family(split_name(&name).0).await?.into_iter();
        let latest = builds.rfind(|build| build.family == name || build.names.contains(&name));
        latest.ok_or_else(|| Error::NotFound(id_or_name.into()))
    }

    /// Lists a family's builds, oldest first.
    pub async fn of_family(&self, family: &str) -> Result<Vec<Build>> {
        Ok(self.catalog.builds_of(family).await?)
    }

    /// Lists the builds that have `search` in their name. A tag in it is ignored.
    pub async fn list(&self, window: Window, search: &str) -> Result<Vec<Build>> {
        Ok(self.catalog.builds_in(window, split_name(search).0).await?)
    }

    /// Returns the builds of `families` that were requested after `time`, newest first.
    pub async fn since(&self, families: &[&str], time: Timestamp) -> Result<Vec<Build>> {
        Ok(self.catalog.builds_since(families, time).await?)
    }

    /// Reads a build's log, which is complete before the build's record says that it has ended.
    pub async fn log(&self, id: &BuildId, offset: u32, limit: u32) -> Result<Vec<Line>> {
        Ok(self.catalog.log(id, offset, limit).await?)
    }

    /// Writes to the catalog and then acts on it, even if the caller hangs up.
    async fn change_job(
        &self,
        id: &BuildId,
        write: impl Future<Output = aenv_catalog::Result<()>> + Send + 'static,
    ) -> Result<()> {
        let (tell, written) = oneshot::channel();
        let (builds, id) = (self.all.clone(), id.clone());
        tokio::spawn(async move {
            let _ = tell.send(write.await);
            // A write that timed out may have been committed all the same. Nothing else may look at this job
            // again, so the loop never gives up.
            while let Err(error) = builds.match_catalog(Some(&id)).await {
                tracing::warn!("cannot take up the build {id} yet: {error}");
                sleep(MIN_RETRY_DELAY).await;
            }
        });
        Ok(written.await.map_err(io::Error::other)??)
    }
}
