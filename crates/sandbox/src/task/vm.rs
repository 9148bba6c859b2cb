//! A task's VM, in the stages of its life: running, kept or stopping after a capture, or evicted and waiting to come back.

use std::sync::Arc;
use std::time::Duration;

use aenv_machine::{Agent, LinkHandle, MachineHandle, PhaseTimer, Source};
use aenv_types::{Egress, Keep, ManifestId, Sandbox, SandboxId};
use aenv_vmm::Exit;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, Result};
use crate::machines::MachineProvider;
use crate::queue::KILL_TIMEOUT;

/// How long after a failed wake the next one is tried.
pub(super) const WAKE_RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// After this many, an evicted sandbox's calls break, and it sleeps until the next call.
const MAX_FAILED_WAKES: u32 = 60;

pub(super) struct Vm<M: MachineProvider> {
    machines: Arc<M>,
    sandbox: SandboxId,
    running: Option<M::Machine>,
    /// A machine that has been captured for a pause. The caller gets its answer before this is stopped or kept.
    stopping: Option<Captured<M::Machine>>,
    /// It is only a cache, because the capture is complete without it.
    kept: Option<Captured<M::Machine>>,
    evicted: Option<Evicted<M::Link>>,
    /// The machine has just been adopted, and its last owner may have died in the middle of a capture.
    needs_resume: bool,
}

struct Captured<M> {
    machine: M,
    capture: ManifestId,
    /// Until when it may wait for its sandbox to resume.
    until: Instant,
}

/// What is kept of a VM that was evicted while it had work.
struct Evicted<L> {
    link: L,
    /// The guest was computing or in a call, and not just waiting for a timer.
    is_busy: bool,
    failed_wakes: u32,
    not_before: Instant,
}

impl<M: MachineProvider> Vm<M> {
    pub(super) fn new(machines: Arc<M>, sandbox: SandboxId) -> Self {
        Self {
            machines,
            sandbox,
            running: None,
            stopping: None,
            kept: None,
            evicted: None,
            needs_resume: false,
        }
    }

    pub(super) fn running(&self) -> Option<&M::Machine> {
        self.running.as_ref()
    }

    pub(super) fn running_mut(&mut self) -> Option<&mut M::Machine> {
        self.running.as_mut()
    }

    pub(super) fn agent(&self) -> Option<&Agent> {
        self.running()?.link().agent()
    }

    pub(super) async fn fault(&self) -> Option<String> {
        self.running()?.fault().await
    }

    pub(super) async fn exit(&self) -> Option<Exit> {
        Some(self.running().filter(|machine| machine.has_exited())?.exited().await)
    }

    /// An evicted VM comes back into its link. See [`MachineProvider::acquire`] for the result.
    pub(super) async fn acquire(
        &mut self,
        sandbox: &Sandbox,
        source: Source,
        timer: &mut PhaseTimer,
    ) -> Result<Option<ManifestId>> {
        if let Some(kept) = &mut self.kept
            && kept.capture == sandbox.snapshot
            && source.snapshot.memory.is_some()
            && self.machines.resume_kept(&mut kept.machine, sandbox, &source).await.is_ok()
        {
            self.running = self.kept.take().map(|kept| kept.machine);
            timer.end("guest");
            return Ok(None);
        }
        self.stop_kept().await;
        let link = self.evicted.as_ref().map(|evicted| &evicted.link);
        let (machine, manifest) = self.machines.acquire(sandbox, source, link, timer).await?;
        self.running = Some(machine);
        self.evicted = None;
        Ok(manifest)
    }

    pub(super) fn adopt(&mut self, machine: M::Machine) {
        self.running = Some(machine);
        self.needs_resume = true;
    }

    pub(super) async fn capture(&mut self, keep: Keep, timer: &mut PhaseTimer) -> Result<ManifestId> {
        let machine = self.running.as_mut().ok_or_else(|| Error::NotFound(self.sandbox.to_string()))?;
        self.machines.capture(machine, keep, timer).await
    }

    /// A failure here takes nothing from the capture before it, so it is only logged. The next call tries again.
    pub(super) async fn resume(&mut self) {
        if let Some(machine) = &mut self.running
            && let Err(error) = machine.resume().await
        {
            tracing::error!("sandbox {} did not continue: {error:#}", self.sandbox);
        }
    }

    pub(super) async fn enforce(&self, rules: &Egress) -> Result<()> {
        let machine = self.running().or(self.kept.as_ref().map(|kept| &kept.machine));
        if let Some(link) = machine.map(MachineHandle::link).or(self.evicted.as_ref().map(|it| &it.link)) {
            link.enforce(rules).await?;
        }
        Ok(())
    }

    /// Tells a guest that runs whether its rules need it to trust an authority. Any other learns that when it starts.
    pub(super) async fn update_trust(&mut self) -> Result<()> {
        let Some(machine) = &mut self.running else { return Ok(()) };
        self.machines.set_up(machine).await
    }

    /// For a machine that has been captured as `capture`. If it can, it waits for `time` in case its sandbox resumes.
    pub(super) fn stop_later(&mut self, capture: ManifestId, time: Duration) {
        self.stopping =
            self.running.take().map(|machine| Captured { machine, capture, until: Instant::now() + time });
    }

    pub(super) fn is_kept(&self) -> bool {
        self.kept.is_some()
    }

    /// Returns once a kept machine is to be stopped, or with `None` at once if there is none.
    pub(super) async fn until_kept_expires(&self, retired: &CancellationToken) -> Option<()> {
        let Captured { machine, until, .. } = self.kept.as_ref()?;
        tokio::select! {
            () = sleep_until(*until) => {}
            () = retired.cancelled() => {}
            _ = machine.eviction_requested() => {}
            _ = machine.exited() => {}
        }
        Some(())
    }

    pub(super) async fn stop_kept(&mut self) {
        if let Some(kept) = self.kept.take() {
            kept.machine.stop().await;
        }
    }

    /// Does what was put off until the caller had its answer.
    pub(super) async fn catch_up(&mut self) {
        if let Some(mut captured) = self.stopping.take() {
            if captured.until > Instant::now() && self.machines.keep(&mut captured.machine).await {
                self.kept = Some(captured);
            } else {
                captured.machine.stop().await;
            }
        }
        if std::mem::take(&mut self.needs_resume) {
            self.resume().await;
        }
    }

    pub(super) async fn stop(&mut self) {
        self.evicted = None;
        self.stop_kept().await;
        if let Some(machine) = self.running.take() {
            machine.stop().await;
        }
    }

    /// Also removes a VM that this task does not have, as after an interrupted start. Says whether there was any.
    pub(super) async fn destroy(&mut self) -> bool {
        self.evicted = None;
        let machine = self.running.take().or(self.kept.take().map(|kept| kept.machine));
        if machine.is_none() && !self.machines.has_vm(&self.sandbox) {
            return false;
        }
        let (machines, sandbox) = (self.machines.clone(), self.sandbox.clone());
        // A VMM cannot die while it waits for its memory, so this may go on in the background.
        let removal = tokio::spawn(async move {
            match machine {
                Some(machine) => machine.stop().await,
                None => machines.remove(&sandbox).await,
            }
        });
        let _ = timeout(KILL_TIMEOUT, removal).await;
        true
    }

    /// Leaves the machine running, for another task or process to adopt.
    pub(super) fn leave(&mut self) {
        if let Some(machine) = self.running.take() {
            machine.leave();
        }
    }

    /// Keeps the connections of a VM that has just been evicted.
    pub(super) fn keep_evicted(&mut self, link: M::Link, is_busy: bool) {
        link.prolong_connections();
        self.evicted = Some(Evicted { link, is_busy, failed_wakes: 0, not_before: Instant::now() });
    }

    pub(super) fn is_evicted(&self) -> bool {
        self.evicted.is_some()
    }

    /// This breaks the calls that wait for it.
    pub(super) fn forget_evicted(&mut self) {
        self.evicted = None;
    }

    /// Returns once an evicted VM fits again, or with `None` at once if there is no such VM.
    pub(super) async fn until_evicted_fits(&self, retired: &CancellationToken) -> Option<()> {
        let evicted = self.evicted.as_ref()?;
        sleep_until(evicted.not_before).await;
        // After a reload it is urgent too: its calls wait in the new process until this one has woken it and let go.
        if evicted.is_busy || retired.run_until_cancelled(self.machines.wait_for_room(false)).await.is_none()
        {
            self.machines.wait_for_room(true).await;
        }
        Some(())
    }

    pub(super) fn note_failed_wake(&mut self, error: &Error) {
        let Some(evicted) = &mut self.evicted else { return };
        evicted.not_before = Instant::now() + WAKE_RETRY_INTERVAL;
        if !matches!(error, Error::Full | Error::StoreUnavailable(_) | Error::Unavailable(_)) {
            tracing::error!("sandbox {} did not wake: {error}", self.sandbox);
            evicted.failed_wakes += 1;
        }
        self.evicted.take_if(|evicted| evicted.failed_wakes >= MAX_FAILED_WAKES);
    }
}
