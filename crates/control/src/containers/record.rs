//! What is stored of a container.

use std::collections::{BTreeMap, BTreeSet};

use aenv_api_types::docker::PublishedPort;
use aenv_guest_protocol::container::{Phase, Spec, Status, Stop};
use aenv_types::{Id, Sandbox, TemplateId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::lookup::long_id;
use crate::Error;

/// This is stored as JSON, so a new field needs a default.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub created_at: Timestamp,
    /// The image as the client named it, and the template that this meant.
    pub image: String,
    pub template: Option<TemplateId>,
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
    pub stop: Stop,
    pub is_removed_at_exit: bool,
    /// Whether the end of an attached client's input is the end of the entry point's.
    pub closes_input: bool,
    /// The networks and the named volumes that it uses. The others of its volumes are its alone.
    pub networks: BTreeSet<String>,
    pub volumes: BTreeSet<String>,
    /// The containers that have one of these [groups](super::Group) in common are services of one sandbox.
    pub groups: BTreeSet<String>,
    /// Whether a relay has files to fetch after its exit.
    pub has_binds: bool,
    /// Whether a relay has ports to open for it.
    pub has_ports: bool,
    /// Where a relay opened its ports at its last start.
    pub ports: Vec<PublishedPort>,
    /// What the protocol wants to show again.
    pub description: Value,
}

/// A container whose sandbox exists.
#[derive(Clone)]
pub struct Container {
    pub(super) id: Id,
    pub name: String,
    pub record: Record,
    pub status: Status,
    pub sandbox: Sandbox,
}

#[derive(Clone, Copy, Debug, PartialEq, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum State {
    Created,
    Running,
    Paused,
    Restarting,
    Exited,
}

impl State {
    pub(crate) fn of(phase: Phase) -> Self {
        match phase {
            Phase::Created => Self::Created,
            Phase::Exited => Self::Exited,
            Phase::Frozen => Self::Paused,
            Phase::Running => Self::Running,
            Phase::Restarting => Self::Restarting,
        }
    }
}

impl Container {
    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn state(&self) -> State {
        match State::of(self.status.phase) {
            State::Running | State::Restarting if self.has_paused_sandbox() => State::Paused,
            state => state,
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.status.phase.is_stopped()
    }

    pub fn not_running(&self) -> Error {
        Error::Conflict(format!("container {} is not running", long_id(self.id())))
    }

    pub(super) fn has_paused_sandbox(&self) -> bool {
        matches!(self.sandbox.state, aenv_types::State::Paused { .. })
    }

    pub fn is_service(&self) -> bool {
        self.record.spec.service.is_some()
    }
}
