//! The task that owns one sandbox. It takes one request at a time, and only a kill can interrupt one.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::{
    Captures, Catalog, Demand, Egress, Ending, Keep, OnTimeout, Reason, Reservation, Retention, Sandbox,
    Settings, State,
};
use aenv_store::{Id, Snapshot};
use anyhow::Context as _;
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::ending::verdict;
use crate::lifecycle::{Request, Step, after, decide, time_until};
use crate::machine::{Machine, identity};
use crate::orders::{Inboxes, Message, Order, Outcome, Source};
use crate::{Error, Laps, Node, Result, lock, quota};

/// How long a sandbox runs on after it could not be paused at its deadline.
const RETRY_AFTER: Duration = Duration::from_secs(60);

const WAKE_AGAIN_AFTER: Duration = Duration::from_secs(5);
const ADMISSION_PATIENCE: Duration = Duration::from_secs(15);
const LONGEST_HISTORY: usize = 32;
/// How long a kill waits for the requests before it, and then for the VM to be gone.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

/// What all actors share.
pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) catalog: Catalog,
    pub(crate) inboxes: Mutex<Inboxes>,
}

enum Turn {
    Own(Request),
    Ordered(Message),
    Rewrite,
}

pub(crate) struct Actor {
    context: Arc<Context>,
    id: Id,
    /// The catalog's row, which only this task writes.
    record: Option<Sandbox>,
    machine: Option<Machine>,
    /// One that has been captured for a pause. Its caller need not wait for its removal.
    spent: Option<Machine>,
    failed_to_wake: Option<Instant>,
    /// A request has been dropped halfway for a kill that waits, which is all that the sandbox is still fit for.
    is_wrecked: bool,
    /// Once it has begun to end. A kill that cuts that short does not change the reason.
    ending: Option<Ending>,
    /// Of the present request.
    laps: Laps,
}

impl Actor {
    pub(crate) fn new(context: Arc<Context>, id: Id) -> Self {
        Self {
            context,
            id,
            record: None,
            machine: None,
            spent: None,
            failed_to_wake: None,
            is_wrecked: false,
            ending: None,
            laps: Laps::start(),
        }
    }

    /// Returns when there is neither a machine nor a request, so a paused sandbox costs only its row.
    pub(crate) async fn run(mut self, mut inbox: mpsc::Receiver<Message>, doom: CancellationToken) {
        let overdue = doom.cancelled().then(|()| tokio::time::sleep(KILL_PATIENCE)).fuse();
        let mut overdue = std::pin::pin!(overdue);
        loop {
            let turn = tokio::select! {
                biased;
                request = self.own_request() => Turn::Own(request),
                Some(message) = inbox.recv() => Turn::Ordered(message),
                Some(()) = self.names_learned() => Turn::Rewrite,
            };
            let is_kill = matches!(&turn, Turn::Ordered((order, _)) if order.is_kill());
            tokio::select! {
                () = self.take(turn) => {}
                () = &mut overdue, if !is_kill => self.is_wrecked = true,
            }
            // Senders hold this lock too, so no message can slip in between the test and the removal.
            let mut inboxes = lock(&self.context.inboxes);
            if self.machine.is_none() && inbox.is_empty() {
                inboxes.by_id.remove(&self.id);
                return;
            }
        }
    }

    async fn take(&mut self, turn: Turn) {
        match turn {
            Turn::Own(request) => self.apply_own(request).await,
            Turn::Rewrite => self.rewrite().await,
            // Traffic whose sender has hung up needs no guest.
            Turn::Ordered((Order::Apply(Request::Traffic), reply)) if reply.is_closed() => {}
            Turn::Ordered((order, _)) if self.is_wrecked && !order.is_kill() => {}
            Turn::Ordered((order, reply)) => {
                let mut outcome = self.obey(order).await;
                // A caller whose request met the VM's end hears of that, and not of the symptom.
                if outcome.is_err() && self.machine.as_ref().is_some_and(|machine| machine.vm.has_exited()) {
                    self.apply_own(Request::VmExited).await;
                    outcome = Err(self.context.missing(&self.id).await);
                }
                drop(reply.send(outcome));
            }
        }
        if let Some(machine) = self.spent.take() {
            self.context.node.stop(machine).await;
        }
    }

    async fn own_request(&self) -> Request {
        let (Some(machine), Some(Sandbox { state: State::Running { deadline }, .. }), false) =
            (&self.machine, &self.record, self.is_wrecked)
        else {
            return std::future::pending().await;
        };
        tokio::select! {
            biased;
            _ = machine.vm.exited() => Request::VmExited,
            () = tokio::time::sleep(time_until(*deadline, Timestamp::now())) => Request::Tick,
        }
    }

    async fn names_learned(&self) -> Option<()> {
        self.machine.as_ref().filter(|_| !self.is_wrecked)?.egress.learned().await;
        Some(())
    }

    async fn apply_own(&mut self, request: Request) {
        let mut outcome = self.apply(request).await;
        // Keeping the disk alone needs the agent's help, and a stuck guest must not run for ever.
        if outcome.is_err()
            && self.record.as_ref().is_some_and(|it| it.settings.on_timeout == OnTimeout::PauseDiskOnly)
        {
            outcome = self.apply(Request::Pause(Keep::Everything)).await;
        }
        if let Err(error) = outcome {
            tracing::error!("sandbox {}: {error}", self.id);
            if let Some(Sandbox { state: State::Running { deadline }, .. }) = &mut self.record {
                *deadline = after(Timestamp::now(), RETRY_AFTER);
            }
        }
    }

    async fn obey(&mut self, order: Order) -> Result<Outcome> {
        self.laps = Laps::start();
        match order {
            Order::Create(new, timeout) => {
                let (sandbox, source, reservation) = *new;
                // A standby brings its own ID. If this fails, the sandbox counts twice for a moment.
                let _ = reservation.transfer(&self.id).await;
                self.restore(sandbox, source, timeout, "created").await?;
            }
            Order::Adopt(machine) => {
                self.record().await?;
                self.machine = Some(*machine);
                // The earlier server may have died in the middle of a capture.
                self.proceed().await;
            }
            Order::Apply(Request::Traffic) => return self.admit_traffic().await,
            Order::Apply(request) => return self.apply(request).await,
            Order::SetEgress(egress) => self.set_egress(egress).await?,
            Order::SetRetention(time) => {
                let mut sandbox = self.record().await?;
                sandbox.settings.retention = time.map(|time| Retention { time, set_at: Timestamp::now() });
                self.write(sandbox, None).await?;
            }
            Order::SleepIfQuiet(time) => {
                if self.machine.as_ref().is_some_and(|it| it.agent.calls().quiet_for() >= Some(time)) {
                    return self.apply(Request::Sleep).await;
                }
            }
            Order::Squeeze(mib) => {
                if let Some(machine) = &mut self.machine {
                    machine.squeeze(mib).await?;
                }
            }
            Order::NoteHarm => {
                let sandbox = self.record().await?;
                if let (None, Some(harm)) = (&sandbox.harm, self.harm().await) {
                    let event = format!("may have met a failure of the host's: {harm}");
                    self.write(Sandbox { harm: Some(harm), ..sandbox }, Some(&event)).await?;
                }
            }
            Order::Leave => self.machine = None,
        }
        let sandbox = self.record().await?;
        Ok(Outcome {
            step: Step::Nothing,
            snapshot: sandbox.snapshot.clone(),
            sandbox,
            agent: self.machine.as_ref().map(|machine| machine.agent.clone()),
            laps: self.laps.take(),
        })
    }

    /// Each attempt on a guest that will not wake takes minutes, and a kill must not queue behind many.
    async fn admit_traffic(&mut self) -> Result<Outcome> {
        if self.failed_to_wake.is_some_and(|when| when.elapsed() < WAKE_AGAIN_AFTER) {
            return Err(Error::Unresponsive(self.id.clone(), anyhow::anyhow!("it has just failed to wake")));
        }
        let outcome = self.apply(Request::Traffic).await;
        self.failed_to_wake = matches!(outcome, Err(Error::Failed(_))).then(Instant::now);
        outcome
    }

    async fn apply(&mut self, request: Request) -> Result<Outcome> {
        let (mut sandbox, now) = (self.record().await?, Timestamp::now());
        let step =
            decide(&sandbox, request, now).map_err(|refusal| Error::Refused(self.id.clone(), refusal))?;
        let mut checkpoint = None;
        match step {
            Step::Nothing => {}
            Step::Become(state) => self.write(Sandbox { state, ..sandbox.clone() }, None).await?,
            Step::Restore { deadline, keep } => {
                let _reservation = self.admit_resume(&sandbox).await?;
                let mut snapshot = self.context.node.manifest(&sandbox.snapshot).await?;
                snapshot.memory = snapshot.memory.filter(|_| keep == Keep::Everything);
                let event = if snapshot.memory.is_some() { "resumed" } else { "resumed from its disk alone" };
                self.restore(sandbox.clone(), Source::Snapshot(snapshot), time_until(deadline, now), event)
                    .await?;
            }
            Step::CaptureAndStop(state) => self.pause(sandbox.clone(), state, request).await?,
            Step::CaptureAndContinue(keep) => {
                let captured = self.capture(keep).await;
                self.proceed().await;
                self.laps.end("guest");
                checkpoint = Some(captured?);
                match keep {
                    Keep::Everything => sandbox.captures.whole = checkpoint.clone(),
                    Keep::DiskOnly => sandbox.captures.disk_only = checkpoint.clone(),
                }
                self.write(sandbox.clone(), Some("captured for a snapshot or a fork")).await?;
            }
            Step::Destroy => self.end(&sandbox, request).await?,
        }
        if let (Request::Traffic | Request::Connect(..), Some(machine)) = (request, &mut self.machine) {
            machine.agent.note_call();
            machine.proceed().await?;
        }
        sandbox = self.record.clone().unwrap_or(sandbox);
        let agent = self.machine.as_ref().map(|machine| machine.agent.clone());
        let laps = self.laps.take();
        Ok(Outcome { step, snapshot: checkpoint.unwrap_or(sandbox.snapshot.clone()), sandbox, agent, laps })
    }

    /// One that sleeps has counted as running all along.
    async fn admit_resume(&mut self, sandbox: &Sandbox) -> Result<Option<Reservation>> {
        if !sandbox.state.is_paused() {
            return Ok(None);
        }
        let catalog = self.context.catalog.of(&sandbox.project);
        let reservation = quota::admit(&catalog, &self.id, Demand::Resume(sandbox.settings.shape)).await?;
        self.laps.end("queue");
        Ok(Some(reservation))
    }

    async fn restore(
        &mut self,
        mut sandbox: Sandbox,
        source: Source,
        timeout: Duration,
        event: &str,
    ) -> Result<()> {
        let (node, Settings { shape, egress, .. }) = (&self.context.node, &sandbox.settings);
        self.laps.end("store");
        self.machine = Some(match source {
            Source::Snapshot(snapshot) => {
                let _admission = node.room.admit(ADMISSION_PATIENCE).await?;
                self.laps.end("queue");
                let (identity, snapshot) =
                    (identity(&sandbox, &snapshot), Snapshot { shape: *shape, ..snapshot });
                node.restore(&self.id, snapshot, identity, egress, &mut self.laps).await?
            }
            Source::Standby(machine) => {
                let identity = identity(&sandbox, &machine.origin);
                node.assign(machine, identity, egress, &mut self.laps).await?
            }
        });
        node.spares.want((*shape).into());
        // A slow start must not use up the sandbox's time.
        sandbox.state = State::Running { deadline: after(Timestamp::now(), timeout) };
        let written = self.write(sandbox, Some(event)).await;
        if written.is_err() {
            self.stop().await;
        }
        written
    }

    /// A failure leaves the sandbox running.
    async fn pause(&mut self, sandbox: Sandbox, state: State, cause: Request) -> Result<()> {
        let keep = if let State::Paused { kept, .. } = state { kept } else { Keep::Everything };
        let event = match cause {
            Request::Shutdown => "paused, because the server stopped",
            Request::Sleep => "put to sleep, because the host ran short of memory",
            Request::Tick => "paused at its deadline",
            _ => "paused",
        };
        let paused = match self.capture(keep).await {
            Ok(snapshot) => {
                let (captures, harm) = (Captures::default(), self.harm().await.or(sandbox.harm));
                self.write(Sandbox { state, snapshot, captures, harm, ..sandbox }, Some(event)).await
            }
            Err(error) => Err(error),
        };
        match paused {
            Ok(()) => self.spent = self.machine.take(),
            Err(_) => self.proceed().await,
        }
        paused
    }

    async fn end(&mut self, sandbox: &Sandbox, cause: Request) -> Result<()> {
        let exit = match &self.machine {
            Some(machine) if machine.vm.has_exited() => Some(machine.vm.exited().await),
            _ => None,
        };
        let asked = if matches!(cause, Request::Kill) { Reason::Killed } else { Reason::Timeout };
        let found = verdict(asked, exit, self.harm().await.or(sandbox.harm.clone()));
        let ending = self.ending.get_or_insert(found).clone();
        // First, so that a client whose connection breaks finds the reason.
        let mut recorded = self.context.record_ending(sandbox, ending.clone()).await;
        let (node, id, machine) = (self.context.node.clone(), self.id.clone(), self.machine.take());
        self.record = None;
        if machine.is_some() || self.is_wrecked {
            // A VMM cannot die while it waits for its memory.
            let removal = tokio::spawn(async move {
                match machine {
                    Some(machine) => node.stop(machine).await,
                    None => node.release(&id).await,
                }
            });
            let _ = tokio::time::timeout(KILL_PATIENCE, removal).await;
        }
        // The disk may be full, and a record must not go on saying that it runs.
        while recorded.is_err() && !lock(&self.context.inboxes).closed {
            tokio::time::sleep(Duration::from_millis(500)).await;
            recorded = self.context.record_ending(sandbox, ending.clone()).await;
        }
        recorded
    }

    async fn harm(&self) -> Option<String> {
        self.context.node.harm_to(&self.machine.as_ref()?.id).await
    }

    /// After a failure either the old rules or the new are in force, until a call succeeds.
    async fn set_egress(&mut self, egress: Egress) -> Result<()> {
        let mut sandbox = self.record().await?;
        if let Some(machine) = &self.machine {
            machine.egress.enforce(egress.policy()).await.context("change the firewall")?;
        }
        sandbox.settings.egress = Egress { resolved: sandbox.settings.egress.resolved, ..egress };
        self.write(sandbox, Some("network rules changed")).await
    }

    async fn capture(&mut self, keep: Keep) -> Result<Id> {
        let node = &self.context.node;
        let machine = self.machine.as_mut().ok_or_else(|| Error::NotFound(self.id.to_string()))?;
        let snapshot = node.capture(machine, keep, &mut self.laps).await?;
        let manifest = node.store.put_manifest(&snapshot).context("store the manifest")?;
        self.laps.end("store");
        Ok(manifest)
    }

    /// A failure here takes nothing from the capture before it, so it is only logged. The next caller tries again.
    async fn proceed(&mut self) {
        if let Some(machine) = &mut self.machine
            && let Err(error) = machine.proceed().await
        {
            tracing::error!("sandbox {} did not continue: {error:#}", self.id);
        }
    }

    async fn stop(&mut self) {
        if let Some(machine) = self.machine.take() {
            self.context.node.stop(machine).await;
        }
    }

    async fn record(&mut self) -> Result<Sandbox> {
        if self.record.is_none() {
            self.record = self.context.catalog.sandbox(&self.id).await?;
        }
        match self.record.clone() {
            Some(sandbox) => Ok(sandbox),
            None => Err(self.context.missing(&self.id).await),
        }
    }

    /// For what is not worth failing a request over.
    async fn rewrite(&mut self) {
        if let Some(sandbox) = self.record.clone()
            && let Err(error) = self.write(sandbox, None).await
        {
            tracing::error!("sandbox {}: {error}", self.id);
        }
    }

    async fn write(&mut self, mut sandbox: Sandbox, event: Option<&str>) -> Result<()> {
        if let Some(machine) = &self.machine {
            sandbox.settings.egress.resolved = machine.egress.resolved().await;
        }
        sandbox.history.extend(event.map(|event| (Timestamp::now(), event.into())));
        sandbox.history.drain(..sandbox.history.len().saturating_sub(LONGEST_HISTORY));
        let Context { node, catalog, .. } = &*self.context;
        let root = (&node.store, &self.id, sandbox.root());
        catalog.of(&sandbox.project).with_root(root, catalog.put_sandbox(&sandbox)).await?;
        self.laps.end("catalog");
        self.record = Some(sandbox);
        Ok(())
    }
}
