//! A container's states, and the task that follows its entry point from a start to the last exit.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::container::{Action, Health, Logs, Outcome, Phase, Restart, Spec, Status, Stop};
use aenv_sync::{blocking, lock};
use axum::body::Bytes;
use futures_util::Stream;
use rustix::process::Signal;
use tokio::net::TcpStream;
use tokio::sync::{Mutex, watch};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::cgroup::Cgroup;
use super::exec::Execs;
use super::log::Log;
use super::mounts::{Mounts, Sources};
use super::registry::Shared;
use super::spawn::{Failure, Run, Watch};
use super::streams::Attached;
use super::{health, volumes};
use crate::mount_namespace::MountNamespace;
use crate::os::since_epoch;
use crate::rpc::{Error, Result};

/// The delay before a restart doubles from the first of these to the second, until a run lasts for the third.
const MIN_RESTART_DELAY: Duration = Duration::from_millis(100);
const MAX_RESTART_DELAY: Duration = Duration::from_secs(60);
const STABLE_TIME: Duration = Duration::from_secs(10);
/// A removal waits this long for those who still read the log.
const READERS_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct Container {
    pub(super) key: String,
    pub(super) execs: Execs,
    shared: Arc<Shared>,
    log: Log,
    /// It is known once the container has been prepared or started.
    spec: watch::Sender<Option<Arc<Spec>>>,
    /// The latest run. After a start that failed there is none.
    run: watch::Sender<Option<Arc<Run>>>,
    mounts: watch::Sender<Option<Arc<Mounts>>>,
    /// The ID under which the host records the latest run that it has asked for.
    pub(super) command: watch::Sender<Option<String>>,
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
    pub(super) fn new(key: String, shared: Arc<Shared>) -> Self {
        let (execs, log, spec, run, mounts, command, supervisor) = Default::default();
        Self { key, execs, shared, log, spec, run, mounts, command, supervisor }
    }

    pub(super) fn note_wake(&self) {
        if self.current().is_ok_and(|run| run.spec.limits.cpu.is_some()) {
            self.cgroup().reset_cpu_quota();
        }
    }

    pub(crate) fn spec(&self) -> Option<Arc<Spec>> {
        self.spec.borrow().clone()
    }

    pub(super) fn set_spec(&self, spec: Arc<Spec>) {
        self.spec.send_replace(Some(spec));
    }

    pub(super) fn cgroup(&self) -> Cgroup {
        Cgroup::of(&self.key)
    }

    pub(crate) fn files(&self) -> Result<MountNamespace> {
        self.mounts.borrow().as_ref().map(|mounts| mounts.files.clone()).ok_or_else(|| self.stopped_service())
    }

    pub(super) fn mounts_of_runs(&self) -> Option<MountNamespace> {
        self.mounts.borrow().as_ref().map(|mounts| mounts.of_runs.clone())
    }

    pub(super) async fn read_log(
        &self,
        request: Logs,
    ) -> io::Result<impl Stream<Item = io::Result<Bytes>> + use<>> {
        Ok(self.log.read(&self.directory().await?, request))
    }

    /// Connects to a port of a service.
    pub(crate) async fn connect(&self, port: u16, tries_loopback: bool) -> io::Result<TcpStream> {
        let link = self.current().ok().and_then(|run| lock(&run.link).clone());
        link.ok_or(io::ErrorKind::ConnectionRefused)?.connect(port, tries_loopback).await
    }

    pub(super) async fn status_when(&self, is_it: impl Fn(&Status) -> bool) -> Status {
        let mut statuses = self.shared.statuses.subscribe();
        let found = statuses.wait_for(|statuses| is_it(&statuses.of(&self.key))).await;
        found.map(|statuses| statuses.of(&self.key)).unwrap_or_default()
    }

    /// Like [`Self::running`], with an error for E2B's clients.
    pub(crate) fn running_service(&self) -> Result<Arc<Run>> {
        self.running().map_err(|_| self.stopped_service())
    }

    fn stopped_service(&self) -> Error {
        let name = self.spec().and_then(|spec| Some(spec.service.as_ref()?.name.clone())).unwrap_or_default();
        Error::new(Code::FailedPrecondition, format!("the service {name} is not running"))
    }

    async fn directory(&self) -> io::Result<PathBuf> {
        Ok(volumes::container_directory(&self.shared.disk.path().await?, &self.key))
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

    /// `command` is the ID under which the host records the run, if the action starts one.
    pub(super) async fn act(self: Arc<Self>, action: Action, command: Option<String>) -> Result<Outcome> {
        let has_acted = match action {
            Action::Prepare(spec) => self.mount(spec.into(), false).await.map(|_| true)?,
            Action::Start(spec, starts) => self.start(spec.into(), starts, command).await,
            Action::Stop(stop) => self.stop(stop, false).await,
            Action::Restart(stop, spec, starts) => {
                self.stop(stop, true).await;
                self.start(spec.into(), starts, command).await
            }
            Action::Remove => self.remove().await.map(|()| true)?,
            Action::Signal(signal) => self.current().is_ok_and(|run| run.signal(signal)),
            Action::Freeze(is_frozen) => self.freeze(is_frozen)?,
            Action::Resize(size) => self.current()?.process.resize(size).is_ok(),
        };
        Ok(Outcome { status: self.status(), has_acted })
    }

    fn status(&self) -> Status {
        self.shared.statuses.borrow().of(&self.key)
    }

    fn phase(&self) -> Phase {
        self.status().phase
    }

    fn update(&self, change: impl FnOnce(&mut Status)) {
        self.shared.statuses.send_modify(|statuses| {
            change(statuses.containers.entry(self.key.clone()).or_default());
            statuses.revision += 1;
        });
    }

    /// A start that fails has acted too, and leaves its error in the status.
    async fn start(self: &Arc<Self>, spec: Arc<Spec>, earlier_starts: u64, command: Option<String>) -> bool {
        let mut slot = self.supervisor.lock().await;
        if slot.as_ref().is_some_and(|supervisor| !supervisor.ended.is_cancelled()) {
            return false;
        }
        self.command.send_replace(command.clone());
        if let Some(started) = self.launch(&spec, earlier_starts, 0, command.as_deref()).await {
            tokio::spawn(self.clone().supervise(spec, started, slot.insert(Supervisor::default()).clone()));
        }
        true
    }

    async fn launch(
        &self,
        spec: &Arc<Spec>,
        earlier_starts: u64,
        restarts: u32,
        command: Option<&str>,
    ) -> Option<Started> {
        let launching = async {
            let mounts = self.mount(spec.clone(), true).await?;
            let (networks, own) = (self.shared.networks.clone(), spec.clone());
            let link = blocking(move || networks.connect(&own)).await?;
            let directory = self.directory().await?;
            let watch = Watch { time: None, result: command.map(|id| (&self.shared.results, id)) };
            let (run, exit) = Run::start(spec.clone(), &mounts, link, self.shared.reaper.clone(), watch)?;
            let logging =
                self.log.record(spec.has_log.then_some(directory), Attached::at(&run.process, 0).output);
            std::result::Result::<_, Failure>::Ok((Arc::new(run), exit, logging))
        };
        let launched = launching.await;
        if let (Err(failure), Some(id)) = (&launched, command) {
            self.shared.results.fail(id, failure.exit_code, &failure.message, &spec.program.env);
        }
        let addresses =
            self.shared.networks.reserve(spec).ok().filter(|_| spec.service.is_some()).unwrap_or_default();
        self.run.send_replace(launched.as_ref().ok().map(|(run, ..)| run.clone()));
        self.update(|status| match &launched {
            Ok((run, ..)) => {
                *status = Status {
                    phase: Phase::Running,
                    starts: status.starts.max(earlier_starts) + 1,
                    exits: status.starts.max(earlier_starts),
                    restarts,
                    pid: run.process.pid(),
                    exit_code: 0,
                    is_oom_killed: false,
                    error: String::new(),
                    started_at: Some(since_epoch()),
                    health: spec.health_check.as_ref().map(|_| Health::default()),
                    addresses: addresses.clone(),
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
    async fn mount(&self, spec: Arc<Spec>, is_start: bool) -> io::Result<Arc<Mounts>> {
        let _only_one = self.shared.mounting.lock().await;
        self.set_spec(spec.clone());
        let is_stale = is_start && self.status().starts > 0;
        if let Some(mounts) = self.mounts.borrow().clone().filter(|_| !is_stale) {
            return Ok(mounts);
        }
        let shared = &self.shared;
        let is_main = shared.main().is_some_and(|main| main.key == self.key);
        let places = shared.disk.uppers().into_iter().map(|upper| upper.place);
        let layers = places.filter(|place| is_main && place.parent().is_some()).collect();
        let sources = Sources { disk: shared.disk.path().await?, images: shared.images()?, layers };
        let addresses = shared.networks.reserve(&spec)?;
        let old = self.mounts.send_replace(None);
        // The disk may be frozen, so this thread, which has to thaw it, must not write to it.
        let mounts = blocking(move || {
            drop(old);
            spec.service.iter().try_for_each(|_| volumes::store_spec(&sources.disk, &spec))?;
            Mounts::make(&spec, &sources, Some(&addresses)).map(Arc::new)
        })
        .await?;
        self.mounts.send_replace(Some(mounts.clone()));
        Ok(mounts)
    }

    async fn remove(&self) -> io::Result<()> {
        self.stop(Stop { signal: Signal::KILL.as_raw(), timeout: None }, false).await;
        let _ = timeout(READERS_TIMEOUT, self.log.until_unread()).await;
        self.run.send_replace(None);
        self.mounts.send_replace(None);
        self.shared.networks.release(&self.key);
        self.cgroup().remove();
        let (images, directory, key) = (self.shared.images()?, self.directory().await?, self.key.clone());
        blocking(move || {
            images.release(&key);
            if directory.exists() { std::fs::remove_dir_all(directory) } else { Ok(()) }
        })
        .await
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
            let Some(next) = self.launch(&spec, 0, restarts, None).await else { return };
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
        if lock(&run.link).take().is_some() {
            let (networks, key) = (self.shared.networks.clone(), self.key.clone());
            let _ = tokio::task::spawn_blocking(move || networks.disconnect(&key)).await;
        }
        (exit_code, self.cgroup().oom_kills() > 0)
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
        self.cgroup().freeze(is_frozen)?;
        self.update(|status| status.phase = wanted);
        Ok(true)
    }
}
