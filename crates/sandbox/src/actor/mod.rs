//! The task that owns one sandbox. It takes one request at a time, and only a kill can interrupt one.

mod custody;
mod eviction;
mod steps;
mod task;
mod termination;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::Catalog;
use aenv_sync::lock;
use aenv_template::Templates;
use aenv_types::{Id, Keep, OnTimeout, Reason, Retention, Sandbox, State};
use jiff::Timestamp;
use tokio_util::sync::CancellationToken;

use self::eviction::Evicted;
pub(crate) use self::task::run;
use self::termination::PendingTermination;
use crate::lifecycle::{Request, Step, after, time_until};
use crate::machine::Machine;
use crate::observe::CREATED;
use crate::orders::{Inboxes, Order, Outcome, Queue, Reply};
use crate::{Error, Node, PhaseTimer, Result};

/// How long a sandbox runs on after it could not be paused at its deadline.
const RETRY_AFTER: Duration = Duration::from_secs(60);
const WAKE_AGAIN_AFTER: Duration = Duration::from_secs(5);
const SETTLE_INTERVAL: Duration = Duration::from_secs(1);

/// What all actors share.
pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) catalog: Catalog,
    pub(crate) templates: Templates,
    pub(crate) inboxes: Mutex<Inboxes>,
    /// How many sandboxes this server has seen end, in the order of `Reason::ALL`.
    pub(crate) endings: [AtomicU64; Reason::ALL.len()],
    /// The server is stopping, or has been replaced.
    pub(crate) closing: CancellationToken,
    /// It has been replaced, by a process that waits to take over each sandbox.
    pub(crate) retired: CancellationToken,
}

enum Turn {
    Own(Request),
    Ordered(Order),
    Evict { is_busy: bool },
    WakeEvicted,
    Rewrite,
    Settle,
    Release,
}

struct Actor {
    context: Arc<Context>,
    id: Id,
    /// The catalog's row, while it is this node's. Only this task writes it.
    record: Option<Sandbox>,
    /// The last write failed, and may have taken effect all the same.
    is_unsure: bool,
    machine: Option<Machine>,
    /// The machine has just been adopted, and its last owner may have died in the middle of a capture.
    is_adopted: bool,
    /// One that has been captured for a pause. Its caller need not wait for its removal.
    spent: Option<Machine>,
    evicted: Option<Evicted>,
    failed_to_wake: Option<Instant>,
    /// A turn has been dropped halfway for a kill that waits, which is all that this actor is still fit for.
    is_wrecked: bool,
    /// From when it begins to end until the catalog says so. A kill that cuts that short does not change the reason.
    termination: Option<PendingTermination>,
    /// When the catalog is next given what it has failed to take.
    settle_at: Instant,
    /// Of the present request.
    timer: PhaseTimer,
}

impl Actor {
    fn new(context: Arc<Context>, id: Id) -> Self {
        Self {
            context,
            id,
            record: None,
            is_unsure: false,
            machine: None,
            is_adopted: false,
            spent: None,
            evicted: None,
            failed_to_wake: None,
            is_wrecked: false,
            termination: None,
            settle_at: Instant::now(),
            timer: PhaseTimer::start(),
        }
    }

    /// Returns when there is neither a machine nor a request, so a paused sandbox costs only its row.
    async fn serve(mut self, queue: &mut Queue) {
        let retired = self.context.retired.clone();
        while !self.try_exit(queue) {
            let mut caller = None;
            let turn = tokio::select! {
                biased;
                request = self.own_request() => Turn::Own(request),
                Some(is_busy) = self.eviction_requested() => Turn::Evict { is_busy },
                Some((order, reply)) = queue.orders.recv() => {
                    caller = Some(reply);
                    Turn::Ordered(order)
                }
                () = retired.cancelled(), if self.is_settled() => continue,
                Some(()) = self.until_unsettled() => Turn::Settle,
                Some(()) = self.until_evicted_fits() => Turn::WakeEvicted,
                Some(()) = self.names_learned() => Turn::Rewrite,
                Some(()) = self.until_releasable() => Turn::Release,
            };
            let is_kill = matches!(&turn, Turn::Ordered(order) if order.is_kill());
            if is_kill {
                queue.kills.take_one();
            }
            tokio::select! {
                biased;
                () = queue.kills.overdue(), if !is_kill => self.is_wrecked = true,
                () = self.take(turn, &mut caller) => {}
            }
            if let Some(caller) = caller {
                drop(caller.send(Err(Error::Interrupted(self.id.clone()))));
            }
            if is_kill && self.is_wrecked {
                self.start_afresh();
            }
        }
    }

    fn try_exit(&mut self, queue: &Queue) -> bool {
        let context = self.context.clone();
        // Senders hold this lock too, so no order can slip in between the test and the removal.
        let mut inboxes = lock(&context.inboxes);
        let has_work = (self.machine.is_some() || self.is_lingering()) && !context.retired.is_cancelled();
        if has_work || !self.is_settled() || !queue.orders.is_empty() {
            return false;
        }
        inboxes.remove(&self.id);
        drop(inboxes);
        self.leave();
        true
    }

    /// Whether another task would find all that this one knows, in the catalog and in the VM's directory.
    fn is_settled(&self) -> bool {
        (!self.is_unsure || self.machine.is_some()) && self.termination.is_none() && self.evicted.is_none()
    }

    /// Forgets all that an interrupted turn may have left half changed. The next order finds it out again.
    fn start_afresh(&mut self) {
        self.publish(None);
        self.leave();
        *self =
            Self { termination: self.termination.take(), ..Self::new(self.context.clone(), self.id.clone()) };
    }

    fn leave(&mut self) {
        if let Some(machine) = self.machine.take() {
            self.context.node.leave(machine);
        }
    }

    async fn take(&mut self, turn: Turn, caller: &mut Option<Reply>) {
        match turn {
            Turn::Own(request) => self.apply_own(request).await,
            Turn::Evict { is_busy } => self.evict(is_busy).await,
            Turn::WakeEvicted => self.wake_evicted().await,
            Turn::Rewrite => self.rewrite().await,
            Turn::Settle => self.settle().await,
            Turn::Release => drop(self.release(None).await),
            // Traffic whose sender has hung up needs no guest.
            Turn::Ordered(Order::Apply(Request::Traffic))
                if caller.as_ref().is_some_and(Reply::is_closed) => {}
            Turn::Ordered(order) => {
                let mut outcome = self.obey(order).await;
                // A caller whose request met the VM's end hears of that, and not of the symptom.
                if outcome.is_err() && self.machine.as_ref().is_some_and(|machine| machine.vm.has_exited()) {
                    self.apply_own(Request::VmExited).await;
                    outcome = Err(self.missing().await);
                }
                if let Some(caller) = caller.take() {
                    drop(caller.send(outcome));
                }
            }
        }
        self.forget_evicted_unless_asleep();
        self.stop_spent().await;
        if std::mem::take(&mut self.is_adopted) {
            self.proceed().await;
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
        self.machine.as_ref()?.link.egress.learned().await;
        Some(())
    }

    async fn until_unsettled(&self) -> Option<()> {
        (self.is_unsure || self.termination.is_some()).then_some(())?;
        tokio::time::sleep_until(self.settle_at.into()).await;
        Some(())
    }

    /// Gives the catalog what it has failed to take.
    async fn settle(&mut self) {
        if self.termination.is_some() {
            let _ = self.finish_termination().await;
        } else if let Some(sandbox) = self.record.clone() {
            let _ = self.write(sandbox, None).await;
        } else {
            // A create failed to write its record. If that is there all the same, this ends it.
            self.is_unsure = self.record().await.is_err_and(|error| error.is_failure());
        }
        self.settle_at = Instant::now() + SETTLE_INTERVAL;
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
        self.timer = PhaseTimer::start();
        match order {
            Order::Create(new, timeout) => {
                let (sandbox, source, reservation) = *new;
                // A standby brings its own ID. If this fails, the sandbox counts twice for a moment.
                let _ = reservation.transfer(&self.id).await;
                self.restore(sandbox, source, timeout, CREATED).await?;
            }
            Order::Recover => self.recover().await?,
            Order::Apply(Request::Traffic) => return self.admit_traffic().await,
            Order::Apply(Request::Kill) => return self.kill().await.map(|sandbox| self.outcome(sandbox)),
            Order::Apply(request) => return self.apply(request).await,
            Order::SetEgress(egress) => self.set_egress(egress).await?,
            Order::SetRetention(time) => {
                let mut sandbox = self.claim().await?;
                sandbox.settings.retention = time.map(|time| Retention { time, set_at: Timestamp::now() });
                self.write(sandbox, None).await?;
            }
            Order::SetIdle(time) => {
                let mut sandbox = self.claim().await?;
                sandbox.settings.idle = time;
                self.write(sandbox, None).await?;
            }
            Order::RollBack(target) => {
                if self.roll_back(*target).await? {
                    return self.apply(Request::Unpark).await;
                }
            }
            Order::IfQuiet(time, request) => {
                if self.machine.as_ref().is_some_and(|it| it.agent().calls().quiet_for() >= Some(time)) {
                    return self.apply(request).await;
                }
            }
            Order::Squeeze(mib) => {
                if let Some(machine) = &mut self.machine {
                    machine.squeeze(mib).await?;
                }
            }
            Order::NoteHarm => {
                let sandbox = self.record().await?;
                if let (None, Some(harm)) = (&sandbox.fault, self.harm().await) {
                    let event = format!("may have met a failure of the host's: {harm}");
                    self.write(Sandbox { fault: Some(harm), ..sandbox }, Some(&event)).await?;
                }
            }
            Order::Reconcile => self.reconcile().await?,
            Order::HandOver(target) => {
                let sandbox = self.record().await?;
                return self.migrate(&target).await.map(|()| self.outcome(sandbox));
            }
            Order::Leave => {
                self.termination = None;
                self.start_afresh();
                return Err(Error::Closing);
            }
        }
        self.record().await.map(|sandbox| self.outcome(sandbox))
    }

    fn outcome(&mut self, sandbox: Sandbox) -> Outcome {
        Outcome {
            step: Step::Nothing,
            snapshot: sandbox.snapshot.clone(),
            sandbox,
            agent: self.machine.as_ref().map(|machine| machine.agent().clone()),
            timer: self.timer.take(),
        }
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

    async fn stop_spent(&mut self) {
        if let Some(machine) = self.spent.take() {
            self.context.node.stop(machine).await;
        }
    }
}
