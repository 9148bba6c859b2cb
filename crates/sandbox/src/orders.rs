//! What a sandbox's task can be told, and what it answers.

use std::collections::HashMap;
use std::time::Duration;

use aenv_catalog::{Egress, Reservation, Sandbox, Template};
use aenv_store::{Id, Snapshot};
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use crate::lifecycle::{Request, Step};
use crate::machine::Machine;
use crate::{Agent, Laps, Result};

pub(crate) enum Order {
    /// Make this record true, with its deadline that far from the moment it runs.
    Create(Box<(Sandbox, Source, Reservation)>, Duration),
    /// Take over the machine of an earlier server.
    Adopt(Box<(Sandbox, Machine)>),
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
    /// Leave the machine running for the next server.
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
    pub(crate) laps: Laps,
}

impl Outcome {
    /// Adds its phases to a caller's.
    pub(crate) fn timed(mut self, laps: &mut Laps) -> Self {
        laps.include(self.laps.take());
        self
    }
}

pub(crate) type Message = (Order, oneshot::Sender<Result<Outcome>>);

pub(crate) struct Inbox {
    pub(crate) sender: mpsc::Sender<Message>,
    /// Cancelled once a kill is in the queue.
    pub(crate) doom: CancellationToken,
    /// Its record while it runs, so that traffic needs no query.
    pub(crate) running: Option<Sandbox>,
}

#[derive(Default)]
pub(crate) struct Inboxes {
    pub(crate) by_id: HashMap<Id, Inbox>,
    pub(crate) closed: bool,
}
