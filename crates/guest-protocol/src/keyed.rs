//! Commands that run once for each key. A caller repeats one request, with a growing offset, until the command ends.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::process::{Config, Exit, Output};
use crate::results::Results;

/// Takes a [`Command`], and returns its [`Progress`].
pub const PATH: &str = "/aenv/v1/command";
/// The same for a command that has [`Limits`], which an older agent would ignore.
pub const LIMITED_PATH: &str = "/aenv/v2/command";
/// Takes a key, kills its command, and returns whether that was running. An unknown key is used up, so that a request
/// that is still on its way starts nothing.
pub const KILL_PATH: &str = "/aenv/v1/command/kill";
/// E2B's clients give a command a key by setting this environment variable.
pub const VARIABLE: &str = "AENV_KEY";
/// How long a request waits for output. The first, which has no offset, waits briefly so its caller soon gets one.
pub const FIRST_WAIT: Duration = Duration::from_millis(250);
pub const MAX_WAIT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Command {
    pub key: String,
    pub process: Config,
    pub user: Option<String>,
    /// The command is killed after this time.
    pub limit: Option<Duration>,
    /// How many bytes of stdout and stderr together the caller has. If this is set, the key must already be known, so
    /// that a caller who follows a command across a rollback does not start it again.
    pub offset: Option<u64>,
    #[serde(default)]
    pub limits: Limits,
    /// See [`crate::results`].
    pub id: Option<String>,
}

/// A command that exceeds one of these is killed, with all that it has started.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: Option<u64>,
    pub cpu_time: Option<Duration>,
    pub output_bytes: Option<u64>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Limit {
    Memory,
    Cpu,
    Output,
}

impl Limit {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Cpu => "cpu",
            Self::Output => "output",
        }
    }
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    /// How many bytes between the offset and `output` are no longer kept.
    pub dropped: u64,
    pub output: Vec<Output>,
    /// Set once the command has ended and `output` holds the last of its output.
    pub ending: Option<Ending>,
    /// This comes with the ending.
    pub results: Option<Results>,
}

/// Stored disks hold this as JSON, so a new field needs a default.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Ending {
    pub exit: Exit,
    pub timed_out: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub exceeded: Option<Limit>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub usage: Option<Usage>,
}

impl Ending {
    /// A command that is past a limit counts as killed, even if it has managed to exit by itself.
    pub fn effective_exit(&self) -> Exit {
        if self.timed_out || self.exceeded.is_some() {
            Exit::by_signal(libc::SIGKILL)
        } else {
            self.exit.clone()
        }
    }
}

impl From<Exit> for Ending {
    fn from(exit: Exit) -> Self {
        Self { exit, ..Self::default() }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub time: Duration,
    /// That of the command and of the processes that it has waited for.
    pub cpu_time: Duration,
    /// That of the largest of those processes.
    pub peak_memory_bytes: u64,
}
