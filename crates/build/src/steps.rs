//! Getting a step's result: from the cache, from another build that is at the same step, or by doing the work.
//!
//! There is no fixed number of slots. Only the host's memory and the project's quota limit how many steps run, so a
//! step that sleeps delays no other.

use std::pin::pin;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::{Build, HoldKind};
use aenv_sync::{InUse, lock};
use aenv_template::{Allowance, DiskShortage, Templates};
use aenv_types::{Id, Platform, Project, Snapshot};
use anyhow::{Context, Result};
use tokio::sync::watch;
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::Log;
use crate::cache::{Cache, LIFETIME};
use crate::failure::Failure;
use crate::work::{StepInput, Worker};

const DISK_CHECK_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Steps {
    worker: Worker,
    cache: Cache,
    templates: Templates,
    /// Indexed by key and memory size, so that a build never fails because another build asked for too little memory.
    in_flight: InUse<(Id, u32), InFlightStep>,
    tasks: TaskTracker,
}

/// One run of a step, which several builds may share. It is abandoned when the last of them drops it.
struct InFlightStep {
    progress: watch::Receiver<Progress>,
    /// The first build takes these, and starts the work.
    controls: Mutex<Option<(watch::Sender<Progress>, CancellationToken)>>,
    _abandon: DropGuard,
}

#[derive(Default)]
struct Progress {
    lines: Vec<String>,
    outcome: Option<Result<Snapshot, Failure>>,
}

impl Steps {
    pub(crate) fn new(worker: Worker, cache: Cache, templates: Templates) -> Arc<Self> {
        Arc::new(Self { worker, cache, templates, in_flight: InUse::default(), tasks: TaskTracker::new() })
    }

    pub(crate) async fn wait_until_idle(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub(crate) fn platform(&self) -> &Platform {
        self.worker.machines.platform()
    }

    /// With `force`, the work is done anew, and its result replaces the cache's. A resumed build does not repeat it.
    pub(crate) async fn result_of(
        self: &Arc<Self>,
        Build { id: build, project, .. }: &Build,
        title: &str,
        input: StepInput,
        force: bool,
        log: &Log,
    ) -> Result<Snapshot> {
        let key = input.key()?;
        // Joining comes before the cache is read. Otherwise a run could finish in between, and be found in neither place.
        let join = || self.in_flight.get_or((key.clone(), input.parent.shape.memory_mib), InFlightStep::new);
        let step = if force { InFlightStep::new() } else { join() };
        let receipt = force.then(|| Id::derived(&[key.as_str().as_bytes(), build.as_str().as_bytes()]));
        let cached = match &receipt {
            Some(receipt) => self.cache.find_receipt(receipt).await?,
            None => self.cache.find(&key).await?,
        };
        if let Some(result) = cached {
            if !self.templates.storage(project).renew(&key, LIFETIME).await? {
                self.count(project, &key, &result).await?;
            }
            log.say(format!("[cached] {title}"));
            return Ok(result);
        }
        let controls = lock(&step.controls).take();
        log.say(format!("[{}] {title}", if controls.is_some() { "running" } else { "shared" }));
        if let Some((progress, stop)) = controls {
            let this = self.clone();
            self.tasks.spawn(async move {
                let say = |line| progress.send_modify(|progress| progress.lines.push(line));
                let outcome = this.run(input, &key, receipt.as_ref(), &say, &stop).await;
                progress.send_modify(|progress| progress.outcome = Some(outcome.map_err(Failure::from)));
            });
        }
        step.follow(log).await
    }

    async fn run(
        &self,
        input: StepInput,
        key: &Id,
        receipt: Option<&Id>,
        say: &(dyn Fn(String) + Sync),
        stop: &CancellationToken,
    ) -> Result<Snapshot> {
        let project = &input.project.clone();
        let allowance = self.templates.storage(project).check().await?;
        allowance.check_disk(0).await?;
        let _inputs = self.cache.hold([&input.parent].into_iter().chain(input.work.other_inputs()))?;
        let stop = stop.child_token();
        let mut performing = pin!(self.worker.perform(input, say, &stop));
        let result = tokio::select! {
            result = &mut performing => result?,
            shortage = wait_for_disk_shortage(&allowance) => {
                stop.cancel();
                // This removes the step's VM, and with it all that the step has written.
                let _ = performing.await;
                return Err(shortage.into());
            }
        };
        self.count(project, key, &result).await?;
        self.cache.keep(key, receipt, &result)?;
        Ok(result)
    }

    /// Counts a result in the project's stored bytes.
    async fn count(&self, project: &Project, key: &Id, result: &Snapshot) -> Result<()> {
        let storage = self.templates.storage(project);
        let evicted = storage.admit(&storage.hold_on(key, HoldKind::Step, result, LIFETIME).await?).await?;
        self.worker.uploads.evict(&evicted);
        Ok(())
    }
}

async fn wait_for_disk_shortage(allowance: &Allowance) -> DiskShortage {
    loop {
        tokio::time::sleep(DISK_CHECK_INTERVAL).await;
        // A catalog that is out of reach is no reason to stop a step.
        if let Err(aenv_template::Error::DiskShortage(shortage)) = allowance.check_disk(0).await {
            return shortage;
        }
    }
}

impl InFlightStep {
    fn new() -> Arc<Self> {
        let (sender, progress) = watch::channel(Progress::default());
        let stop = CancellationToken::new();
        Arc::new(Self {
            progress,
            controls: Mutex::new(Some((sender, stop.clone()))),
            _abandon: stop.drop_guard(),
        })
    }

    /// Copies the step's output to `log`, from its start, and returns the step's result.
    async fn follow(&self, log: &Log) -> Result<Snapshot> {
        let mut receiver = self.progress.clone();
        let mut seen = 0;
        loop {
            let news = receiver.wait_for(|now| now.lines.len() > seen || now.outcome.is_some());
            let progress = news.await.context("the step was lost: see the server's log")?;
            progress.lines[seen..].iter().for_each(|line| log.say(line));
            seen = progress.lines.len();
            if let Some(outcome) = progress.outcome.clone() {
                return Ok(outcome?);
            }
        }
    }
}
