//! Runs one started build to its end, and records how it ended.
//!
//! A new build and a resumed one take the same path: the job runs from its first step, and finds in the cache the
//! steps that are done.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;
use std::time::Duration;

use aenv_catalog::{Build, Catalog, JobState, Progress};
use aenv_store::Store;
use aenv_template::Templates;
use anyhow::{Result, anyhow, bail};
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use crate::failure::is_transient;
use crate::job::{Built, Job, uploads_of};
use crate::steps::Steps;
use crate::{BASE, Input, Log, Planner, Uploads, log};

/// A build that was running at this many crashes of a server may be their cause, and is not resumed again.
const MAX_CRASHES: i64 = 3;
/// How long a build waits for a store or a catalog that is out of reach.
const OUTAGE_TIMEOUT: Duration = Duration::from_secs(3600);
pub(crate) const MIN_RETRY_DELAY: Duration = Duration::from_secs(1);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(60);
const CANCELLED: &str = "the build was cancelled";

pub(crate) struct Runner {
    pub(crate) catalog: Catalog,
    pub(crate) store: Store,
    pub(crate) templates: Templates,
    pub(crate) uploads: Uploads,
    pub(crate) planner: Box<dyn Planner>,
    pub(crate) steps: Arc<Steps>,
}

#[derive(Clone)]
pub(crate) struct Controls {
    /// Makes the build fail.
    pub(crate) cancel: CancellationToken,
    /// Stops the work and leaves the record as it is, for another server.
    pub(crate) abandon: CancellationToken,
}

impl Runner {
    pub(crate) async fn run(&self, mut build: Build, state: JobState, controls: &Controls) {
        let Controls { cancel, abandon } = controls;
        let (log, log_writer) = log::open();
        let requested = &build.clone();
        let working = async move {
            let work = async {
                // The last server may have stopped between publishing the template and recording that.
                if retrying(&log, || self.is_published(requested)).await? {
                    return Ok(None);
                }
                let input = &input_of(state)?;
                if requested.progress != Progress::Waiting {
                    log.say("the build was interrupted, and goes on from its last finished step");
                }
                retrying(&log, || self.make(requested, input, &log)).await.map(Some)
            };
            let work = cancel.run_until_cancelled(AssertUnwindSafe(work).catch_unwind());
            abandon.run_until_cancelled(work).await.map(|outcome| match outcome {
                Some(Ok(outcome)) => outcome,
                Some(Err(_)) => Err(anyhow!("the build has met a bug of the server: see the server's log")),
                None => Err(anyhow!(CANCELLED)),
            })
        };
        let (outcome, ()) = tokio::join!(working, log_writer.write_to(&self.catalog, &mut build));
        let outcome = match outcome {
            None => return,
            Some(Ok(Some(built))) => self.publish(&build, &built, abandon).await,
            Some(outcome) => outcome.map(drop),
        };
        // A shutdown may be what made it fail, so the next server finds out for itself.
        if outcome.is_ok() || !abandon.is_cancelled() {
            self.end(build, outcome, abandon).await;
        }
    }

    async fn is_published(&self, build: &Build) -> Result<bool> {
        let template = self.templates.of(&build.project).look_up(build.id.as_str()).await?;
        Ok(template.is_some_and(|template| template.id == build.id))
    }

    async fn make(&self, build: &Build, input: &Input, log: &Log) -> Result<Built> {
        log.enter(BASE);
        let plan = match input {
            Input::Plan(plan) => (**plan).clone(),
            Input::Recipe(recipe) => self.planner.plan(&build.project, recipe, log).await?,
        };
        let templates = &self.templates.of(&build.project);
        let uploads = self.uploads.of(&build.project);
        let decrypt =
            |(id, text): (&String, &String)| Ok((id.clone(), self.planner.decrypt(&build.project, text)?));
        let secrets = Arc::new(plan.secrets.iter().map(decrypt).collect::<Result<_>>()?);
        let job = Job { build, steps: &self.steps, templates, log, force: plan.force, secrets };

        tokio::select! {
            biased;
            never = uploads.keep(uploads_of(&plan)) => match never {},
            outcome = job.run(plan) => outcome,
        }
    }

    /// Makes the build's template. Once this has begun, a cancel is too late.
    async fn publish(
        &self,
        build: &Build,
        Built { snapshot, network, .. }: &Built,
        abandon: &CancellationToken,
    ) -> Result<()> {
        let templates = self.templates.of(&build.project);
        let add = async || {
            if !self.is_published(build).await? {
                templates.add_build(build, snapshot, network.clone()).await?;
            }
            anyhow::Ok(())
        };
        while let Err(error) = add().await {
            if !is_transient(&error) || abandon.run_until_cancelled(sleep(MIN_RETRY_DELAY)).await.is_none() {
                return Err(error);
            }
        }
        // The steps are uploaded first, so that the next build finds them cached on whichever node it runs.
        if self.templates.has_remote_readers() {
            abandon.run_until_cancelled(self.store.flush(Duration::ZERO)).await;
        }
        Ok(())
    }

    async fn end(&self, build: Build, outcome: Result<()>, abandon: &CancellationToken) {
        let place = if let Progress::Building { place } = &build.progress { place } else { BASE }.to_owned();
        let progress = match outcome {
            Ok(()) => Progress::Ready,
            Err(error) => Progress::Failed { place, message: format!("{error:#}") },
        };
        let build = Build { progress, updated_at: Timestamp::now(), ..build };
        while let Err(error) = self.catalog.put_build(&build).await {
            tracing::warn!("cannot record the end of the build {} yet: {error}", build.id);
            if abandon.run_until_cancelled(sleep(5 * MIN_RETRY_DELAY)).await.is_none() {
                return;
            }
        }
    }
}

/// Returns the job's input, or the reason why the job must not run.
fn input_of(state: JobState) -> Result<Input> {
    const REMEDY: &str = "build again, and its finished steps are cached";
    match state {
        JobState::Runnable { input, crashes } if crashes < MAX_CRASHES => Input::decode(&input),
        JobState::Runnable { crashes, .. } => {
            bail!("the server crashed {crashes} times during the build: {REMEDY}")
        }
        JobState::Cancelled => bail!(CANCELLED),
        JobState::InputLost => bail!("the server stopped during the build, before it was upgraded: {REMEDY}"),
    }
}

async fn retrying<T, F: Future<Output = Result<T>>>(log: &Log, work: impl Fn() -> F) -> Result<T> {
    let mut failing_since = None;
    let mut delay = MIN_RETRY_DELAY;
    loop {
        match work().await {
            Err(error)
                if is_transient(&error)
                    && failing_since.get_or_insert_with(Instant::now).elapsed() < OUTAGE_TIMEOUT =>
            {
                log.say(format!("trying again in {} s, because of: {error:#}", delay.as_secs()));
                sleep(delay).await;
                delay = MAX_RETRY_DELAY.min(2 * delay);
            }
            outcome => return outcome,
        }
    }
}
