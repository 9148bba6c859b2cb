//! The container's states, and the task that follows its entry point from a start to the last exit.

use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::container::{Action, Health, Outcome, Phase, Restart, Spec, Status, Stop};
use aenv_sync::blocking;
use rustix::process::Signal;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::log::Log;
use super::mounts::Mounts;
use super::spawn::{Failure, Run};
use super::streams::Attached;
use super::{cgroup, health, volumes};
use crate::disk::Disk;
use crate::os::since_epoch;
use crate::process::Reaper;
use crate::rpc::{Error, Result};

/// The delay before a restart doubles from the first of these to the second, until a run lasts for the third.
const MIN_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);
const STABLE_TIME: Duration = Duration::from_secs(10);

pub(crate) struct Container {
    disk: Disk,
    reaper: Reaper,
    log: Log,
    status: watch::Sender<Status>,
    /// The latest run. After a start that failed there is none.
    run: watch::Sender<Option<Arc<Run>>>,
    mounts: Mutex<Mounts>,
    /// This is locked during a start.
    supervisor: Mutex<Option<Supervisor>>,
}

#[derive(Clone, Default)]
struct Supervisor {
    /// The restart policy no longer applies.
    stopping: CancellationToken,
    /// The exit is the first half of a restart, so the container must not seem to have stopped.
    restarting: CancellationToken,
    ended: CancellationToken,
}

/// A run, the task that returns its exit code, and the task that writes its log.
type Started = (Arc<Run>, JoinHandle<u8>, JoinHandle<()>);

impl Container {
    pub(crate) fn new(disk: Disk, reaper: Reaper) -> Self {
        Self {
            disk,
            reaper,
            log: Log::default(),
            status: Default::default(),
            run: Default::default(),
            mounts: Mutex::default(),
            supervisor: Mutex::default(),
        }
    }

    pub(crate) fn note_wake(&self, now: Duration) {
        if self.current().is_ok_and(|run| run.spec.limits.cpu.is_some()) {
            cgroup::reset_cpu_quota();
        }
        // See `Status::revision`.
        self.update(|status| status.revision = status.revision.max(now.as_micros().try_into().unwrap_or(0)));
    }

    pub(super) fn log(&self) -> &Log {
        &self.log
    }

    pub(super) async fn status_after(&self, revision: u64) -> Status {
        let _ = self.status.subscribe().wait_for(|status| status.revision > revision).await;
        self.status.borrow().clone()
    }

    /// The run whose processes exist, even if they are frozen.
    pub(super) fn current(&self) -> Result<Arc<Run>> {
        let run = self.run.borrow().clone().filter(|run| !run.process.has_ended());
        run.ok_or_else(|| Error::new(Code::FailedPrecondition, "is not running"))
    }

    pub(super) fn running(&self) -> Result<Arc<Run>> {
        match self.phase() {
            Phase::Frozen => {
                Err(Error::new(Code::FailedPrecondition, "is paused, unpause the container before exec"))
            }
            _ => self.current(),
        }
    }

    /// Attaches to the current run from here on, or else to the next from its beginning.
    pub(super) fn attach(&self) -> impl Future<Output = Option<Attached>> + use<> {
        let current =
            self.current().ok().map(|run| Attached::at(&run.process, run.process.transcript.length()));
        let mut runs = self.run.subscribe();
        async move {
            if current.is_some() {
                return current;
            }
            runs.changed().await.ok()?;
            runs.borrow().as_ref().map(|run| Attached::at(&run.process, 0))
        }
    }

    pub(super) async fn act(self: Arc<Self>, action: Action) -> Result<Outcome> {
        let has_acted = match action {
            Action::Prepare(spec) => self.mount(spec.into(), false).await.map(|()| true)?,
            Action::Start(spec) => self.start(spec.into()).await,
            Action::Stop(stop) => self.stop(stop, false).await,
            Action::Restart(stop, spec) => {
                self.stop(stop, true).await;
                self.start(spec.into()).await
            }
            Action::Signal(signal) => self.current().is_ok_and(|run| run.signal(signal)),
            Action::Freeze(is_frozen) => self.freeze(is_frozen)?,
            Action::Resize(size) => self.current()?.process.resize(size).is_ok(),
        };
        Ok(Outcome { status: self.status.borrow().clone(), has_acted })
    }

    fn phase(&self) -> Phase {
        self.status.borrow().phase
    }

    fn update(&self, change: impl FnOnce(&mut Status)) {
        self.status.send_modify(|status| {
            change(status);
            status.revision += 1;
        });
    }

    /// A start that fails has acted too, and leaves its error in the status.
    async fn start(self: &Arc<Self>, spec: Arc<Spec>) -> bool {
        let mut slot = self.supervisor.lock().await;
        if slot.as_ref().is_some_and(|supervisor| !supervisor.ended.is_cancelled()) {
            return false;
        }
        if let Some(started) = self.launch(&spec, 0).await {
            tokio::spawn(self.clone().supervise(spec, started, slot.insert(Supervisor::default()).clone()));
        }
        true
    }

    async fn launch(&self, spec: &Arc<Spec>, restarts: u32) -> Option<Started> {
        let launching = async {
            self.mount(spec.clone(), true).await?;
            let directory = volumes::container_directory(&self.disk.path().await?, &spec.key);
            let (run, exit) = Run::start(spec.clone(), self.reaper.clone())?;
            let logging =
                self.log.record(spec.has_log.then_some(directory), Attached::at(&run.process, 0).output);
            std::result::Result::<_, Failure>::Ok((Arc::new(run), exit, logging))
        };
        let launched = launching.await;
        self.run.send_replace(launched.as_ref().ok().map(|(run, ..)| run.clone()));
        self.update(|status| match &launched {
            Ok((run, ..)) => {
                *status = Status {
                    phase: Phase::Running,
                    starts: status.starts + 1,
                    restarts,
                    pid: run.process.pid(),
                    exit_code: 0,
                    is_oom_killed: false,
                    error: String::new(),
                    started_at: Some(since_epoch()),
                    health: spec.health_check.as_ref().map(|_| Health::default()),
                    ..status.clone()
                };
            }
            Err(failure) => {
                status.phase = if status.starts == 0 { Phase::Created } else { Phase::Exited };
                status.exit_code = failure.exit_code;
                status.error = failure.message.clone();
            }
        });
        launched.ok()
    }

    /// With `is_start`, what an earlier run has mounted is mounted anew, which empties each tmpfs.
    async fn mount(&self, spec: Arc<Spec>, is_start: bool) -> std::io::Result<()> {
        let mut slot = self.mounts.lock().await;
        let is_stale = is_start && self.status.borrow().starts > 0;
        if is_stale || slot.is_empty() {
            let old = std::mem::take(&mut *slot);
            let disk = self.disk.path().await?;
            // The disk may be frozen, so this thread, which has to thaw it, must not write to it.
            *slot = blocking(move || {
                drop(old);
                Mounts::make(&spec, &disk)
            })
            .await?;
        }
        Ok(())
    }

    async fn supervise(self: Arc<Self>, spec: Arc<Spec>, mut started: Started, supervisor: Supervisor) {
        let _ended = supervisor.ended.drop_guard_ref();
        let mut delay = MIN_RESTART_DELAY;
        for restarts in 1.. {
            let began = Instant::now();
            let (exit_code, is_oom_killed) = self.follow(started).await;
            let is_due = match spec.restart {
                _ if supervisor.stopping.is_cancelled() => false,
                Restart::Never => false,
                Restart::Always => true,
                Restart::OnFailure(max) => exit_code != 0 && (max == 0 || restarts <= max),
            };
            let stopped =
                || if supervisor.restarting.is_cancelled() { Phase::Restarting } else { Phase::Exited };
            self.update(|status| {
                status.phase = if is_due { Phase::Restarting } else { stopped() };
                status.exits += 1;
                status.pid = 0;
                status.exit_code = exit_code;
                status.is_oom_killed = is_oom_killed;
                status.finished_at = Some(since_epoch());
                status.health.iter_mut().for_each(|health| health.is_healthy = Some(false));
            });
            if !is_due {
                return;
            }
            if began.elapsed() > STABLE_TIME {
                delay = MIN_RESTART_DELAY;
            }
            if supervisor.stopping.run_until_cancelled(sleep(delay)).await.is_none() {
                return self.update(|status| status.phase = stopped());
            }
            delay = MAX_RESTART_DELAY.min(2 * delay);
            let _starting = self.supervisor.lock().await;
            let Some(next) = self.launch(&spec, restarts).await else { return };
            started = next;
        }
    }

    /// Checks the run's health until it exits. Also says whether the kernel has killed any of it for lack of memory.
    async fn follow(&self, (run, exit, logging): Started) -> (u8, bool) {
        let report = |health| self.update(|status| status.health = Some(health));
        let exit_code = tokio::select! {
            exit_code = exit => exit_code.unwrap_or(u8::MAX),
            Some(never) = health::monitor(&run, || self.phase() == Phase::Frozen, report) => match never {},
        };
        // Whoever learns of the exit must find all of the output in the log.
        let _ = logging.await;
        (exit_code, cgroup::oom_kills() > 0)
    }

    async fn stop(&self, Stop { signal, timeout: limit }: Stop, is_restart: bool) -> bool {
        let supervisor = self.supervisor.lock().await.clone();
        let Some(supervisor) = supervisor.filter(|it| !it.ended.is_cancelled()) else { return false };
        if is_restart {
            supervisor.restarting.cancel();
        }
        supervisor.stopping.cancel();
        let send = |signal| self.current().map(|run| run.signal(signal));
        let _ = send(signal).and_then(|_| self.freeze(false));
        if timeout(limit.unwrap_or(Duration::MAX), supervisor.ended.cancelled()).await.is_err() {
            let _ = send(Signal::KILL.as_raw());
            supervisor.ended.cancelled().await;
        }
        true
    }

    fn freeze(&self, is_frozen: bool) -> Result<bool> {
        self.current()?;
        let wanted = if is_frozen { Phase::Frozen } else { Phase::Running };
        if self.phase() == wanted {
            return Ok(false);
        }
        cgroup::freeze(is_frozen)?;
        self.update(|status| status.phase = wanted);
        Ok(true)
    }
}
