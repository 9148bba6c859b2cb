//! What a sandbox's task can be told, and what it answers.

use std::time::Duration;

use aenv_machine::{Addition, Agent, PhaseTimer};
use aenv_types::{Egress, ManifestId, Sandbox, Settings};

use crate::lifecycle::{Input, NewSandbox};

/// Counts against a project's quota until it is dropped.
pub(crate) type Reservation = Box<dyn Send + Sync>;

pub(crate) enum Command {
    Apply(Input),
    /// The reservation travels with the command, so that it lasts even if the caller hangs up.
    Create(Box<NewSandbox>, Reservation),
    /// Apply the input, unless the guest has had a call within this time.
    IfQuiet(Duration, Input),
    SetEgress(Egress),
    /// Wake the sandbox, and give it another image.
    Join(Addition),
    /// Give a paused sandbox another size.
    Resize(aenv_types::Shape, Option<aenv_types::Size>),
    /// Change settings that only the record holds.
    Configure(Box<dyn FnOnce(&mut Settings) + Send>),
    /// Give the guest's balloon this many MiB.
    SetBalloon(u32),
    /// Note in the record whether the VM's disks or memory have failed it.
    CheckFault,
    /// Bring the usage in the task's record up to date.
    Measure,
    /// Take over what another process or task has left under this ID: adopt the VM if it should run, or else remove it.
    Recover,
    /// Check that the catalog still agrees with the task.
    Reconcile,
    /// Leave the VM running for the next server, and give up whatever is unfinished.
    Leave,
}

impl Command {
    pub(crate) fn is_kill(&self) -> bool {
        matches!(self, Self::Apply(Input::Kill))
    }
}

pub(crate) struct Outcome {
    pub(crate) sandbox: Sandbox,
    pub(crate) was_restored: bool,
    /// The manifest of its latest capture.
    pub(crate) snapshot: ManifestId,
    pub(crate) agent: Option<Agent>,
    pub(crate) timer: PhaseTimer,
}

impl Outcome {
    /// Adds the task's phases to a caller's.
    pub(crate) fn timed(mut self, timer: &mut PhaseTimer) -> Self {
        timer.include(self.timer.take());
        self
    }
}
