//! Carries out what the lifecycle has decided.

use std::time::Duration;

use aenv_api_types::record::{Event, EventKind};
use aenv_machine::{MachineHandle, PhaseTimer, Source};
use aenv_types::{Captures, Keep, ManifestId, NodeId, Sandbox, State};
use tokio::time::timeout;

use super::accounting;
use super::context::Ownership;
use super::owned::Owned;
use crate::command::Outcome;
use crate::error::{Error, Result};
use crate::lifecycle::{Action, CREATED, Checkpoint, Deadline, Input, Suspension, decide, time_until};
use crate::machines::MachineProvider;
use crate::queue::KILL_TIMEOUT;

/// How long a sandbox that is migrating stays stopped while uploads fail.
const MIGRATION_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a pause waits to hear whether the agent answers.
const PROBE_TIMEOUT: Duration = Duration::from_secs(3);

/// One command's work on a sandbox.
pub(super) struct Transition<'a, M: MachineProvider> {
    owned: &'a mut Owned<M>,
    timer: PhaseTimer,
}

impl<'a, M: MachineProvider> Transition<'a, M> {
    pub(super) fn new(owned: &'a mut Owned<M>) -> Self {
        Self { owned, timer: PhaseTimer::start() }
    }

    pub(super) async fn apply(&mut self, input: Input) -> Result<Outcome> {
        let (mut sandbox, action) = self.decide(&input).await?;
        if let Input::Shutdown = input {
            self.owned.vm.forget_evicted();
        }
        let was_restored = matches!(action, Action::Restore(..));
        let mut captured = None;
        match action {
            Action::Nothing => {}
            Action::Write => self.write(sandbox.clone(), None).await?,
            Action::Start(source, deadline) => {
                let event = Event::new(EventKind::Created, CREATED).about(&sandbox.descent().parent);
                self.start(sandbox.clone(), *source, deadline, event).await?
            }
            Action::Restore(keep, deadline) => self.restore(sandbox.clone(), keep, deadline).await?,
            Action::WakeFirst => {
                Box::pin(self.apply(Input::Wake)).await?;
                return Box::pin(self.apply(input)).await;
            }
            Action::CaptureAndStop(suspension) => self.suspend(sandbox.clone(), suspension).await?,
            Action::CaptureAndContinue(keep) => {
                let manifest = self.capture(&mut sandbox, keep).await;
                self.owned.vm.resume().await;
                self.timer.end("guest");
                captured = Some(manifest?);
                let event = Event::new(EventKind::Captured, "captured for a snapshot or a fork");
                self.write(sandbox.clone(), Some(event)).await?;
            }
            Action::RollBack(checkpoint) => {
                if self.roll_back(sandbox.clone(), *checkpoint).await? {
                    return Box::pin(self.apply(Input::Wake)).await;
                }
            }
            Action::Migrate(suspension, target) => self.migrate(sandbox.clone(), suspension, target).await?,
            Action::Terminate(reason) => {
                accounting::settle(self.owned, &mut sandbox).await;
                self.owned.terminate(sandbox.clone(), reason).await?
            }
        }
        // What the sandbox was woken for must not find it asleep again.
        let is_call = matches!(input, Input::Traffic | Input::Connect(..));
        if let Some(agent) = self.owned.vm.agent()
            && (is_call || matches!(input, Input::Wake))
        {
            agent.note_call();
        }
        if is_call && let Some(machine) = self.owned.vm.running_mut() {
            machine.resume().await?;
        }
        let sandbox = self.owned.record().cloned().unwrap_or(sandbox);
        let snapshot = captured.unwrap_or(sandbox.snapshot.clone());
        let agent = self.owned.vm.agent().cloned();
        Ok(Outcome { sandbox, was_restored, snapshot, agent, timer: self.timer.take() })
    }

    /// A sandbox that has no owner is claimed only if the input changes it.
    async fn decide(&mut self, input: &Input) -> Result<(Sandbox, Action)> {
        let context = self.owned.context.clone();
        let id = self.owned.id.clone();
        let refused = |refusal| Error::Refused(id.clone(), refusal);
        let decide = |current| decide(current, input.clone(), (context.now)()).map_err(refused);
        let (sandbox, action) = match input {
            Input::Create(_) => return decide(self.owned.record().cloned()),
            Input::Kill => return decide(Some(self.claim_for_kill().await?)),
            Input::Connect(..) | Input::Resume(..) if context.machines.check_not_draining().is_ok() => {
                decide(Some(self.owned.claim_or_load().await?))?
            }
            _ => decide(Some(self.owned.load().await?))?,
        };
        if sandbox.node.is_some() || matches!(action, Action::Nothing) {
            return Ok((sandbox, action));
        }
        if let Action::Restore(..) = action {
            context.machines.check_not_draining()?;
        }
        decide(Some(self.owned.claim().await?))
    }

    /// A kill works in any state, even on a sandbox whose VM cannot be adopted.
    async fn claim_for_kill(&mut self) -> Result<Sandbox> {
        if let Some(sandbox) = self.owned.terminating() {
            return Ok(sandbox.clone());
        }
        match timeout(KILL_TIMEOUT, self.owned.claim()).await {
            Ok(Ok(sandbox)) => Ok(sandbox),
            Ok(Err(error)) if !error.is_failure() => Err(error),
            _ => self.owned.context.records.claim(&self.owned.id).await,
        }
    }

    async fn restore(&mut self, mut sandbox: Sandbox, keep: Keep, deadline: Deadline) -> Result<()> {
        let records = self.owned.context.records.clone();
        // A sandbox that sleeps has counted as running all along.
        let mut _reservation = None;
        if sandbox.state.is_paused() {
            _reservation = Some(records.reserve_resume(&sandbox).await?);
            self.timer.end("queue");
        }
        // Release 0.1.0 kept no fallbacks.
        if sandbox.fallbacks.is_empty() {
            sandbox.fallbacks.push(sandbox.snapshot.clone());
        }
        let mut snapshot = records.manifest(&sandbox.snapshot).await?;
        snapshot.memory = snapshot.memory.filter(|_| keep == Keep::Everything);
        let event = if snapshot.memory.is_some() { "resumed" } else { "resumed from its disk alone" };
        let sleep = sandbox.sleep.take().filter(|_| matches!(sandbox.state, State::Asleep { .. }));
        let slept = sleep.map(|sleep| time_until((self.owned.context.now)(), sleep.since));
        let event = Event::new(EventKind::Resumed, event);
        let was_stuck = std::mem::take(&mut sandbox.was_stuck) && snapshot.memory.is_some();
        self.start(sandbox, Source { slept, is_private: true, was_stuck, ..snapshot.into() }, deadline, event)
            .await
    }

    async fn start(
        &mut self,
        mut sandbox: Sandbox,
        source: Source,
        deadline: Deadline,
        event: Event,
    ) -> Result<()> {
        self.timer.end("store");
        let was_evicted = self.owned.vm.is_evicted();
        if let Some(manifest) = self.owned.vm.acquire(&sandbox, source, &mut self.timer).await? {
            sandbox.fallbacks.fill(manifest.clone());
            sandbox.snapshot = manifest;
        }
        let now = (self.owned.context.now)();
        sandbox.state = deadline.running(now);
        sandbox.usage.begin(now, was_evicted);
        if let Some(agent) = self.owned.vm.agent().filter(|_| sandbox.has_open_commands) {
            agent.commands().set_incomplete();
        }
        if was_evicted {
            // Its calls have gone on already, so it keeps running even if the write fails. The write is then repeated.
            self.owned.set_record(Some(sandbox.clone()));
        }
        let written = self.write(sandbox, Some(event)).await;
        if written.is_err() && !was_evicted {
            self.owned.vm.stop().await;
        }
        written
    }

    /// A failure leaves the sandbox running.
    async fn suspend(
        &mut self,
        mut sandbox: Sandbox,
        Suspension(state, event, sleep): Suspension,
    ) -> Result<()> {
        let keep = if let State::Paused { kept, .. } = state { kept } else { Keep::Everything };
        let event = Event::new(if state.is_paused() { EventKind::Paused } else { EventKind::Slept }, event);
        let measuring = accounting::start_measuring(self.owned);
        // An eviction cannot wait for a guest, and a sandbox that moves goes on at once.
        let is_pause = matches!(state, State::Paused { kept: Keep::Everything, .. });
        if state.is_paused() || sleep.is_some() {
            let probed = self.owned.vm.agent().filter(|_| is_pause).cloned();
            let probing = async { Some(timeout(PROBE_TIMEOUT, probed?.ping()).await.is_err()) };
            let (is_stuck, _) = tokio::join!(probing, accounting::collect_results(self.owned, &sandbox));
            sandbox.was_stuck = is_stuck == Some(true);
        }
        let may_keep = is_pause && !sandbox.was_stuck;
        let suspending = async {
            let snapshot = self.capture(&mut sandbox, keep).await?;
            accounting::add_usage(self.owned, &mut sandbox, measuring).await;
            let fault = self.owned.vm.fault().await.or(sandbox.fault);
            let captures = Captures::default();
            let record = Sandbox { state, snapshot: snapshot.clone(), captures, fault, sleep, ..sandbox };
            self.write(record, Some(event)).await.map(|()| snapshot)
        };
        match suspending.await {
            Ok(snapshot) => {
                // A sandbox sleeps in order to free its memory, so only a pause keeps the VM.
                let time = if may_keep { self.owned.context.keep_paused } else { Duration::ZERO };
                self.owned.vm.stop_later(snapshot, time);
                Ok(())
            }
            Err(error) => {
                self.owned.vm.resume().await;
                Err(error)
            }
        }
    }

    /// The task's record names the capture from now on, even if a write fails, because the VM builds on its layers.
    async fn capture(&mut self, sandbox: &mut Sandbox, keep: Keep) -> Result<ManifestId> {
        let manifest = self.owned.vm.capture(keep, &mut self.timer).await?;
        self.timer.end("store");
        self.owned.add_fallback(sandbox, &manifest);
        match keep {
            Keep::Everything => sandbox.captures.whole = Some(manifest.clone()),
            Keep::DiskOnly => sandbox.captures.disk_only = Some(manifest.clone()),
        }
        self.owned.set_record(Some(sandbox.clone()));
        Ok(manifest)
    }

    /// Says whether the sandbox had a VM. The record changes first, so after a crash the sandbox is either as it was or
    /// asleep at the snapshot.
    async fn roll_back(&mut self, mut sandbox: Sandbox, checkpoint: Checkpoint) -> Result<bool> {
        let was_running = self.owned.vm.running().is_some();
        let context = &self.owned.context;
        if was_running || context.ownership == Ownership::Permanent {
            checkpoint.memory.iter().try_for_each(|memory| context.machines.check_platform(memory))?;
        }
        accounting::settle(self.owned, &mut sandbox).await;
        sandbox.was_stuck = false;
        let event = Event::new(EventKind::RolledBack, format!("rolled back to {}", checkpoint.template));
        self.write(sandbox, Some(event.about(&checkpoint.template))).await?;
        self.owned.vm.stop().await;
        self.timer.end("vmm");
        Ok(was_running)
    }

    /// The sandbox's callers wait meanwhile, and then look for it again.
    async fn migrate(
        &mut self,
        sandbox: Sandbox,
        suspension: Option<Suspension>,
        target: NodeId,
    ) -> Result<()> {
        let records = self.owned.context.records.clone();
        if let Some(cause) = records.upload_error() {
            return Err(Error::Unavailable(format!(
                "nothing can move while uploads to the store fail ({cause})"
            )));
        }
        if let Some(suspension) = suspension {
            self.suspend(sandbox, suspension).await?;
        }
        self.owned.vm.catch_up().await;
        self.owned.vm.stop().await;
        if let Err(error) = records.flush(&self.owned.id, MIGRATION_TIMEOUT).await {
            Box::pin(self.apply(Input::Wake)).await?;
            return Err(Error::Unavailable(error.to_string()));
        }
        self.owned.release(Some(&target)).await
    }

    async fn write(&mut self, sandbox: Sandbox, event: Option<Event>) -> Result<()> {
        let written = self.owned.write(sandbox, event).await;
        self.timer.end("catalog");
        written
    }
}
