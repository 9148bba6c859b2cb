//! What a sandbox's task can be told, and what it answers.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use aenv_catalog::Reservation;
use aenv_types::{Egress, Id, Sandbox, Snapshot, Template};
use tokio::sync::{Semaphore, mpsc, oneshot, watch};
use tokio::time::{Instant, sleep_until};

use crate::lifecycle::{Request, Step};
use crate::machine::Machine;
use crate::{Agent, PhaseTimer, Result};

pub(crate) enum Order {
    /// Make this record true, with its deadline that far from the moment it runs.
    Create(Box<(Sandbox, Source, Reservation)>, Duration),
    /// Take over what another process or task has left under this ID: adopt its VM if it should run, or else remove it.
    Recover,
    Apply(Request),
    SetEgress(Egress),
    SetRetention(Option<Duration>),
    SetIdle(Option<Duration>),
    RollBack(Box<(Template, Snapshot)>),
    /// Unless it has had a call within this time.
    IfQuiet(Duration, Request),
    /// Inflate its balloon to this many MiB.
    Squeeze(u32),
    /// Look whether its volumes have failed it.
    NoteHarm,
    /// Look whether the catalog still agrees.
    Reconcile,
    /// Give it to this node.
    HandOver(Id),
    /// Leave the machine running for the next server, and give up whatever is unfinished.
    Leave,
}

impl Order {
    pub(crate) fn is_kill(&self) -> bool {
        matches!(self, Self::Apply(Request::Kill))
    }
}

/// Where a sandbox's machine comes from.
#[expect(clippy::large_enum_variant, reason = "an order has it in a box")]
pub(crate) enum Source {
    Snapshot(Snapshot),
    Standby(Machine),
}

pub(crate) struct Outcome {
    pub(crate) step: Step,
    pub(crate) sandbox: Sandbox,
    /// The manifest of its latest capture.
    pub(crate) snapshot: Id,
    pub(crate) agent: Option<Agent>,
    pub(crate) timer: PhaseTimer,
}

impl Outcome {
    /// Adds its phases to a caller's.
    pub(crate) fn timed(mut self, timer: &mut PhaseTimer) -> Self {
        timer.include(self.timer.take());
        self
    }
}

pub(crate) type Reply = oneshot::Sender<Result<Outcome>>;

/// How long a kill waits for the orders before it, and then for the VM to be gone.
pub(crate) const KILL_TIMEOUT: Duration = Duration::from_secs(5);

/// The senders' end of a task's queue.
pub(crate) struct Inbox {
    sender: mpsc::Sender<(Order, Reply)>,
    kills: Kills,
    /// Its record while it runs, so that traffic needs no query.
    pub(crate) running: Option<Sandbox>,
}

/// The task's end.
pub(crate) struct Queue {
    pub(crate) orders: mpsc::Receiver<(Order, Reply)>,
    pub(crate) kills: Kills,
}

impl Inbox {
    pub(crate) fn new() -> (Self, Queue) {
        // Bounded only so that it tells its length: a kill or a shutdown always gets in.
        let (sender, orders) = mpsc::channel(Semaphore::MAX_PERMITS);
        let kills = Kills::default();
        (Self { sender, kills: kills.clone(), running: None }, Queue { orders, kills })
    }

    pub(crate) fn waiting(&self) -> usize {
        self.sender.max_capacity() - self.sender.capacity()
    }

    pub(crate) fn post(&self, order: Order) -> oneshot::Receiver<Result<Outcome>> {
        if order.is_kill() {
            self.kills.0.send_modify(|kills| kills.push_back(Instant::now()));
        }
        let (reply, outcome) = oneshot::channel();
        let _ = self.sender.try_send((order, reply));
        outcome
    }
}

/// When each kill in a queue was posted.
#[derive(Clone, Default)]
pub(crate) struct Kills(watch::Sender<VecDeque<Instant>>);

impl Kills {
    /// Returns when the oldest was posted, as soon as there is one.
    pub(crate) async fn oldest(&self) -> Instant {
        let mut kills = self.0.subscribe();
        let waiting = kills.wait_for(|kills| !kills.is_empty()).await;
        waiting.expect("this is a sender")[0]
    }

    /// Returns once a kill has waited for long enough.
    pub(crate) async fn overdue(&self) {
        sleep_until(self.oldest().await + KILL_TIMEOUT).await;
    }

    /// A kill that has left the queue interrupts nothing more, even if it fails.
    pub(crate) fn take_one(&self) {
        self.0.send_modify(|kills| _ = kills.pop_front());
    }
}

pub(crate) type Inboxes = HashMap<Id, Inbox>;

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn only_a_kill_that_is_still_in_the_queue_can_interrupt() {
        let (inbox, queue) = Inbox::new();
        let _replies = [Request::Look, Request::Kill, Request::Kill].map(|it| inbox.post(Order::Apply(it)));
        for waits in [true, true, false] {
            assert_eq!(queue.kills.oldest().now_or_never().is_some(), waits);
            queue.kills.take_one();
        }
    }
}
