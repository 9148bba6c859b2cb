//! Getting a step's result: from the cache, from another build that is at the same step, or by doing the work.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::Project;
use aenv_store::{Id, InUse, Platform, Snapshot};
use anyhow::{Context, Result, anyhow};
use tokio::sync::{Semaphore, watch};
use tokio_util::sync::{CancellationToken, DropGuard};
use tokio_util::task::TaskTracker;

use crate::cache::Cache;
use crate::work::{Files, Work, Worker};
use crate::{Log, lock};

pub(crate) struct Steps {
    shared: Arc<Shared>,
    /// By key and memory size: a build must not fail for the lack of memory that another asked for.
    flights: InUse<(Id, u32), Flight>,
    tasks: TaskTracker,
}

struct Shared {
    worker: Worker,
    cache: Cache,
    turns: Semaphore,
}

/// One run of a step. It is abandoned when the last build that waits for it lets go.
struct Flight {
    progress: watch::Receiver<Progress>,
    /// Whoever takes this does the work.
    controls: Mutex<Option<(watch::Sender<Progress>, CancellationToken)>>,
    _abandon: DropGuard,
}

#[derive(Default)]
struct Progress {
    lines: Vec<String>,
    outcome: Option<Result<Snapshot, String>>,
}

impl Steps {
    pub(crate) fn new(worker: Worker, cache: Cache, tasks: TaskTracker) -> Self {
        // Most steps wait for the network as much as they compute.
        let turns = Semaphore::new(2 * std::thread::available_parallelism().map_or(1, usize::from).max(2));
        Self { shared: Arc::new(Shared { worker, cache, turns }), flights: InUse::default(), tasks }
    }

    pub(crate) fn platform(&self) -> &Platform {
        self.shared.worker.node.platform()
    }

    /// With `force`, the work is done anew, and its result replaces the cache's.
    pub(crate) async fn take(
        &self,
        project: &Project,
        title: &str,
        parent: &Snapshot,
        work: Work,
        force: bool,
        log: &Log,
    ) -> Result<Snapshot> {
        // The parent counts by its layers, not by its own key, so all that follows a forced step runs again.
        let inputs = serde_json::to_vec(&(Files(parent.clone()), &work))?;
        let key = Id::derived_for(project.salt(), &[b"step 1", &inputs]);
        // Before the cache is read, or a flight could land in between and be missed both ways.
        let join = || self.flights.get_or((key.clone(), parent.shape.memory_mib), Flight::new);
        let flight = if force { Flight::new() } else { join() };
        if !force && let Some(result) = self.shared.cache.find(&key).await? {
            log.say(format!("[cached] {title}"));
            return Ok(result);
        }
        let controls = lock(&flight.controls).take();
        log.say(format!("[{}] {title}", if controls.is_some() { "running" } else { "shared" }));
        if let Some((progress, stop)) = controls {
            let (shared, project, parent) = (self.shared.clone(), project.clone(), parent.clone());
            self.tasks.spawn(async move {
                let say = |line| progress.send_modify(|progress| progress.lines.push(line));
                let outcome = shared.run(&project, &key, parent, work, &say, &stop).await;
                progress
                    .send_modify(|progress| progress.outcome = Some(outcome.map_err(|e| format!("{e:#}"))));
            });
        }
        flight.follow(log).await
    }
}

impl Shared {
    async fn run(
        &self,
        project: &Project,
        key: &Id,
        parent: Snapshot,
        work: Work,
        say: &(dyn Fn(String) + Sync),
        stop: &CancellationToken,
    ) -> Result<Snapshot> {
        const LONGEST_STEP: Duration = Duration::from_secs(6 * 3600);
        self.cache.hold([&parent].into_iter().chain(work.other_input()), 4 * LONGEST_STEP)?;
        let _turn = stop.run_until_cancelled(self.turns.acquire()).await.context("it was abandoned")??;
        let result = self.worker.perform(project, parent, work, say, (stop, LONGEST_STEP)).await?;
        self.cache.keep(key, &result)?;
        Ok(result)
    }
}

impl Flight {
    fn new() -> Arc<Self> {
        let ((sender, progress), stop) = (watch::channel(Progress::default()), CancellationToken::new());
        Arc::new(Self {
            progress,
            controls: Mutex::new(Some((sender, stop.clone()))),
            _abandon: stop.drop_guard(),
        })
    }

    /// Copies all of its output to `log`, from the start.
    async fn follow(&self, log: &Log) -> Result<Snapshot> {
        let (mut receiver, mut seen) = (self.progress.clone(), 0);
        loop {
            let news = receiver.wait_for(|now| now.lines.len() > seen || now.outcome.is_some());
            let progress = news.await.context("the step was lost: see the server's log")?;
            progress.lines[seen..].iter().for_each(|line| log.say(line));
            seen = progress.lines.len();
            if let Some(outcome) = progress.outcome.clone() {
                return outcome.map_err(|message| anyhow!(message));
            }
        }
    }
}
