//! The task that owns one sandbox. It takes one request at a time, and only a kill can interrupt one.

mod custody;
mod steps;

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_catalog::{Catalog, Ending, Keep, OnTimeout, Reason, Retention, Sandbox, State};
use aenv_store::Id;
use aenv_template::Templates;
use futures_util::FutureExt;
use jiff::Timestamp;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use crate::lifecycle::{Request, Step, after, time_until};
use crate::machine::Machine;
use crate::observe::CREATED;
use crate::orders::{Inboxes, Message, Order, Outcome};
use crate::{Error, Laps, Node, Result, lock};

/// How long a sandbox runs on after it could not be paused at its deadline.
const RETRY_AFTER: Duration = Duration::from_secs(60);

const WAKE_AGAIN_AFTER: Duration = Duration::from_secs(5);
/// How long a kill waits for the requests before it, and then for the VM to be gone.
const KILL_PATIENCE: Duration = Duration::from_secs(5);

/// What all actors share.
pub(crate) struct Context {
    pub(crate) node: Arc<Node>,
    pub(crate) catalog: Catalog,
    pub(crate) templates: Templates,
    pub(crate) inboxes: Mutex<Inboxes>,
    /// How many sandboxes this server has seen end, in the order of `Reason::ALL`.
    pub(crate) endings: [AtomicU64; Reason::ALL.len()],
}

enum Turn {
    Own(Request),
    Ordered(Message),
    Rewrite,
    Release,
}

pub(crate) struct Actor {
    context: Arc<Context>,
    id: Id,
    /// The catalog's row, while it is this node's. Only this task writes it.
    record: Option<Sandbox>,
    /// The last write failed, and may have taken effect all the same.
    is_unsure: bool,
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
            is_unsure: false,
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
                Some(()) = self.until_releasable() => Turn::Release,
            };
            let is_kill = matches!(&turn, Turn::Ordered((order, _)) if order.is_kill());
            tokio::select! {
                () = self.take(turn) => {}
                () = &mut overdue, if !is_kill => self.is_wrecked = true,
            }
            // Senders hold this lock too, so no message can slip in between the test and the removal.
            let mut inboxes = lock(&self.context.inboxes);
            if self.machine.is_none() && inbox.is_empty() && !self.is_lingering() {
                inboxes.by_id.remove(&self.id);
                return;
            }
        }
    }

    async fn take(&mut self, turn: Turn) {
        match turn {
            Turn::Own(request) => self.apply_own(request).await,
            Turn::Rewrite => self.rewrite().await,
            Turn::Release => drop(self.release(None).await),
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
        self.stop_spent().await;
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
                self.restore(sandbox, source, timeout, CREATED).await?;
            }
            Order::Adopt(adopted) => {
                let (sandbox, machine) = *adopted;
                self.remember(Some(sandbox));
                self.machine = Some(machine);
                // The earlier server may have died in the middle of a capture.
                self.proceed().await;
            }
            Order::Apply(Request::Traffic) => return self.admit_traffic().await,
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
                if self.machine.as_ref().is_some_and(|it| it.agent.calls().quiet_for() >= Some(time)) {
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
                if let (None, Some(harm)) = (&sandbox.harm, self.harm().await) {
                    let event = format!("may have met a failure of the host's: {harm}");
                    self.write(Sandbox { harm: Some(harm), ..sandbox }, Some(&event)).await?;
                }
            }
            Order::Reconcile => self.reconcile().await?,
            Order::HandOver(heir) => {
                let sandbox = self.record().await?;
                return self.hand_over(&heir).await.map(|()| self.outcome(sandbox));
            }
            Order::Leave => {
                (self.machine, self.record) = (None, None);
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
            agent: self.machine.as_ref().map(|machine| machine.agent.clone()),
            laps: self.laps.take(),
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
