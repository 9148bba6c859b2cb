//! What the catalog stores, as JSON. A new field needs a default, so that older rows still open.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_store::{Id, Shape};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sandbox {
    pub id: Id,
    /// The manifest that it was last restored from or paused to.
    pub snapshot: Id,
    pub state: State,
    pub access_token: String,
    pub started_at: Timestamp,
    pub settings: Settings,
}

/// What a sandbox was created with, and what its forks inherit.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub template: Id,
    pub template_name: Option<String>,
    pub shape: Shape,
    pub metadata: BTreeMap<String, String>,
    pub env: BTreeMap<String, String>,
    pub on_timeout: OnTimeout,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnTimeout {
    Kill,
    Pause,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Running {
        deadline: Timestamp,
    },
    Paused {
        since: Timestamp,
    },
    /// Paused by the server's shutdown, not by its user: any call wakes it, with the time it had left.
    Parked {
        since: Timestamp,
        time_left: Duration,
    },
}

/// A snapshot that sandboxes can be created from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Template {
    pub id: Id,
    pub snapshot: Id,
    pub shape: Shape,
    pub source: Source,
    pub created_at: Timestamp,
    /// These have a table of their own, because a name moves to the newest template that claims it.
    #[serde(skip)]
    pub names: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    Image,
    Sandbox(Id),
}
