//! The task that owns one sandbox. It handles one event at a time, and only a kill can interrupt one.

mod accounting;
mod actions;
mod context;
mod owned;
mod supervisor;
mod termination;
#[cfg(test)]
mod tests;
mod vm;

use std::sync::Arc;
use std::time::Duration;

use aenv_api_types::record::{self, EventKind};
use aenv_machine::{Addition, LinkHandle, MachineHandle};
use aenv_types::{Egress, Keep, OnTimeout, Sandbox, SandboxId, State};
use tokio::time::{Instant, sleep, timeout};

use self::actions::Transition;
pub(crate) use self::context::Context;
pub use self::context::Ownership;
use self::owned::Owned;
pub(crate) use self::supervisor::supervise;
use self::vm::WAKE_RETRY_INTERVAL;
use crate::command::{Command, Outcome};
use crate::error::{Error, Result};
use crate::lifecycle::{Input, after, time_until};
use crate::machines::MachineProvider;
use crate::queue::{Queue, Reply};
use crate::registry::Registry;

/// How long a sandbox runs on after it could not be paused at its deadline.
const DEADLINE_RETRY_INTERVAL: Duration = Duration::from_secs(60);
/// A guest that is slower to say whether it has work is taken to have some.
const ACTIVITY_TIMEOUT: Duration = Duration::from_secs(2);
/// The loss of a host loses up to this much of the usage of its sandboxes.
const USAGE_STORE_INTERVAL: Duration = Duration::from_secs(60);

enum Event {
    Command(Command),
    /// The VM has exited, or the deadline has passed.
    Own(Input),
    /// The flag says whether the VM was seen to have work.
    EvictionRequested(bool),
    EvictedFits,
    KeptExpired,
    NameResolved,
    Retry,
    Releasable,
}

pub(crate) struct Task<M: MachineProvider> {
    owned: Owned<M>,
    registry: Arc<Registry>,
    failed_to_wake: Option<Instant>,
    usage_stored_at: Instant,
    /// An event has been dropped halfway for a kill that waits. That kill is all that the task is still fit for.
    is_aborted: bool,
}

impl<M: MachineProvider> Task<M> {
    pub(crate) fn new(context: Arc<Context<M>>, registry: Arc<Registry>, id: SandboxId) -> Self {
        let owned = Owned::new(context, registry.clone(), id);
        Self { owned, registry, failed_to_wake: None, usage_stored_at: Instant::now(), is_aborted: false }
    }

    /// Returns when there is neither a VM nor a command, so a paused sandbox costs only its row.
    pub(crate) async fn run(mut self, queue: &mut Queue) {
        let retired = self.registry.retired.clone();
        while !self.try_exit() {
            let mut caller = None;
            let event = tokio::select! {
                biased;
                Some(event) = self.vm_event() => event,
                Some(()) = self.owned.vm.until_kept_expires(&retired) => Event::KeptExpired,
                Some((command, reply)) = queue.commands.recv() => {
                    caller = Some(reply);
                    Event::Command(command)
                }
                () = retired.cancelled(), if self.owned.is_settled() => continue,
                Some(()) = self.owned.until_retry() => Event::Retry,
                Some(()) = self.owned.vm.until_evicted_fits(&retired) => Event::EvictedFits,
                Some(()) = self.until_name_resolved() => Event::NameResolved,
                Some(()) = self.owned.until_releasable() => Event::Releasable,
            };
            let is_kill = matches!(&event, Event::Command(command) if command.is_kill());
            if is_kill {
                queue.kills.take_one();
            }
            tokio::select! {
                biased;
                () = queue.kills.overdue(), if !is_kill => self.is_aborted = true,
                () = self.handle(event, &mut caller) => {}
            }
            if let Some(caller) = caller {
                drop(caller.send(Err(Error::Interrupted(self.owned.id.clone()))));
            }
            if is_kill && std::mem::take(&mut self.is_aborted) {
                self.owned.reset();
            }
        }
        self.owned.vm.leave();
    }

    fn try_exit(&self) -> bool {
        let has_work = self.owned.vm.running().is_some() || self.owned.is_releasing();
        (!has_work || self.registry.retired.is_cancelled())
            && self.owned.is_settled()
            && self.registry.remove_if_idle(&self.owned.id)
    }

    async fn vm_event(&self) -> Option<Event> {
        let machine = self.owned.vm.running().filter(|_| !self.is_aborted)?;
        let State::Running { deadline } = self.owned.record()?.state else { return None };
        Some(tokio::select! {
            biased;
            _ = machine.exited() => Event::Own(Input::VmExited),
            () = sleep(time_until(deadline, (self.owned.context.now)())) => Event::Own(Input::Tick),
            is_busy = machine.eviction_requested() => Event::EvictionRequested(is_busy),
        })
    }

    async fn until_name_resolved(&self) -> Option<()> {
        self.owned.vm.running()?.link().name_resolved().await;
        Some(())
    }

    async fn handle(&mut self, event: Event, caller: &mut Option<Reply>) {
        match event {
            // Traffic whose sender has hung up needs no guest.
            Event::Command(Command::Apply(Input::Traffic))
                if caller.as_ref().is_some_and(Reply::is_closed) => {}
            Event::Command(command) => {
                let mut outcome = self.execute(command).await;
                // A caller whose command met the VM's end is told of that, and not of the symptom.
                if outcome.is_err() && self.owned.vm.running().is_some_and(MachineHandle::has_exited) {
                    self.apply_own(Input::VmExited).await;
                    outcome = Err(self.owned.missing().await);
                }
                if let Some(caller) = caller.take() {
                    drop(caller.send(outcome));
                }
            }
            Event::Own(input) => self.apply_own(input).await,
            Event::EvictionRequested(is_busy) => self.evict(is_busy).await,
            Event::EvictedFits => {
                if let Err(error) = self.apply(Input::Wake).await {
                    self.owned.vm.note_failed_wake(&error);
                }
            }
            Event::KeptExpired => self.owned.vm.stop_kept().await,
            Event::NameResolved => {
                if let Err(error) = self.owned.rewrite().await {
                    tracing::error!("sandbox {}: {error}", self.owned.id);
                }
            }
            Event::Retry => self.owned.retry().await,
            Event::Releasable => drop(self.owned.release(None).await),
        }
        if !matches!(self.owned.record(), Some(Sandbox { state: State::Asleep { .. }, .. })) {
            self.owned.vm.forget_evicted();
        }
        self.owned.vm.catch_up().await;
    }

    async fn execute(&mut self, command: Command) -> Result<Outcome> {
        let owned = &mut self.owned;
        match command {
            Command::Apply(Input::Traffic) => return self.admit_traffic().await,
            Command::Apply(input) => return self.apply(input).await,
            Command::Create(new, _reservation) => return self.apply(Input::Create(new)).await,
            Command::IfQuiet(time, input) => {
                if owned.vm.agent().is_some_and(|agent| agent.calls().quiet_for() >= Some(time)) {
                    return self.apply(input).await;
                }
            }
            // After a failure either the old rules or the new are in force, until a call succeeds.
            Command::SetEgress(egress) => {
                let mut sandbox = owned.claim().await?;
                owned.vm.enforce(&egress).await?;
                // Closing a sandbox must not depend on its agent, so only a change of trust asks that.
                if egress.rules.headers.is_empty() != sandbox.settings.egress.rules.headers.is_empty() {
                    match owned.vm.update_trust().await {
                        Err(error) if !egress.rules.headers.is_empty() => {
                            return owned.vm.enforce(&sandbox.settings.egress).await.and(Err(error));
                        }
                        Err(error) => tracing::warn!("sandbox {} still trusts the proxy: {error}", owned.id),
                        Ok(()) => {}
                    }
                }
                sandbox.settings.egress = Egress { resolved: sandbox.settings.egress.resolved, ..egress };
                owned
                    .write(
                        sandbox,
                        Some(record::Event::new(EventKind::NetworkChanged, "network rules changed")),
                    )
                    .await?;
            }
            Command::Join(addition) => self.join(&addition).await?,
            Command::Configure(change) => {
                let mut sandbox = owned.claim().await?;
                change(&mut sandbox.settings);
                owned.write(sandbox, None).await?;
            }
            Command::Resize(shape, size) => {
                let mut sandbox = owned.claim().await?;
                if (sandbox.settings.shape, sandbox.settings.size) != (shape, size) {
                    if !sandbox.state.is_paused() {
                        return Err(Error::Conflict(
                            "it was resumed meanwhile: pause it, and resize it again".into(),
                        ));
                    }
                    (sandbox.settings.shape, sandbox.settings.size) = (shape, size);
                    owned.write(sandbox, None).await?;
                }
            }
            Command::SetBalloon(mib) => {
                if let Some(machine) = owned.vm.running_mut() {
                    machine.set_balloon(mib).await?;
                }
            }
            Command::CheckFault => {
                let sandbox = owned.load().await?;
                if let (None, Some(fault)) = (&sandbox.fault, owned.vm.fault().await) {
                    let event = format!("may have met a failure of the host's: {fault}");
                    owned
                        .write(
                            Sandbox { fault: Some(fault), ..sandbox },
                            Some(record::Event::new(EventKind::Fault, event)),
                        )
                        .await?;
                }
            }
            Command::Measure => {
                let mut sandbox = owned.load().await?;
                if let measuring @ Some(_) = accounting::start_measuring(owned) {
                    accounting::add_usage(owned, &mut sandbox, measuring).await;
                    owned.set_record(Some(sandbox));
                    if self.usage_stored_at.elapsed() >= USAGE_STORE_INTERVAL {
                        self.usage_stored_at = Instant::now();
                        // A write that fails is tried again by itself.
                        drop(owned.rewrite().await);
                    }
                }
            }
            Command::Recover => owned.recover().await?,
            Command::Reconcile => owned.reconcile().await?,
            Command::Leave => {
                owned.give_up();
                return Err(Error::Closing);
            }
        }
        self.apply(Input::Look).await
    }

    async fn apply(&mut self, input: Input) -> Result<Outcome> {
        Transition::new(&mut self.owned).apply(input).await
    }

    /// The sandbox's GC root names the image before its guest can read it.
    async fn join(&mut self, addition: &Addition) -> Result<()> {
        let mut sandbox = self.admit_traffic().await?.sandbox;
        let machines = self.owned.context.machines.clone();
        let id = sandbox.id.to_string();
        let gone = || Error::NotFound(id.clone());
        if let Some(manifest) =
            machines.prepare_join(self.owned.vm.running().ok_or_else(gone)?, addition).await?
        {
            sandbox.captures.joined = Some(manifest);
            self.owned
                .write(sandbox, Some(record::Event::new(EventKind::Mounted, "an image was added")))
                .await?;
        }
        machines.join(self.owned.vm.running_mut().ok_or_else(gone)?, addition).await
    }

    /// For an input that has no caller to hear of a failure.
    async fn apply_own(&mut self, input: Input) {
        let mut outcome = self.apply(input).await;
        // Keeping the disk alone needs the agent's help, and a stuck guest must not run for ever.
        if outcome.is_err()
            && self.owned.record().is_some_and(|it| it.settings.on_timeout == OnTimeout::PauseDiskOnly)
        {
            outcome = self.apply(Input::Pause(Keep::Everything)).await;
        }
        if let Err(error) = outcome {
            tracing::error!("sandbox {}: {error}", self.owned.id);
            let now = (self.owned.context.now)();
            if let Some(Sandbox { state: State::Running { deadline }, .. }) = self.owned.record_mut() {
                *deadline = after(now, DEADLINE_RETRY_INTERVAL);
            }
        }
    }

    /// Each attempt on a guest that will not wake takes minutes, and other commands must not queue behind many.
    async fn admit_traffic(&mut self) -> Result<Outcome> {
        if self.failed_to_wake.is_some_and(|when| when.elapsed() < WAKE_RETRY_INTERVAL) {
            let cause = anyhow::anyhow!("it has just failed to wake");
            return Err(Error::Unresponsive(self.owned.id.clone(), cause));
        }
        let outcome = self.apply(Input::Traffic).await;
        self.failed_to_wake = matches!(outcome, Err(Error::Failed(_))).then(Instant::now);
        outcome
    }

    /// Puts the sandbox to sleep. If it has work, it keeps its connections and wakes again by itself.
    async fn evict(&mut self, mut is_busy: bool) {
        let Some(link) = self.owned.vm.running().map(|machine| machine.link().clone()) else { return };
        is_busy |= link.agent().is_some_and(|agent| agent.calls().quiet_for().is_none());
        let has_work = match link.agent() {
            Some(agent) if !is_busy => {
                !matches!(timeout(ACTIVITY_TIMEOUT, agent.activity()).await, Ok(Ok(it)) if !it.is_working)
            }
            _ => is_busy,
        };
        let id = self.owned.id.clone();
        match self.apply(Input::Evict).await {
            Ok(_) if has_work => {
                tracing::warn!("memory is short: sandbox {id} sleeps until there is room");
                self.owned.vm.keep_evicted(link, is_busy);
            }
            Ok(_) => tracing::warn!("memory is short: sandbox {id} sleeps until its next call"),
            Err(error) => {
                if let Some(machine) = self.owned.vm.running_mut() {
                    machine.throttle(&error).await;
                }
            }
        }
    }
}
