//! Commands that run once for each key. A caller repeats one request, with a growing offset, until the command ends.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::process::{Config, Exit, Output};

/// Takes a [`Command`], and returns its [`Progress`].
pub const PATH: &str = "/aenv/v1/command";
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
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    /// How many bytes between the offset and `output` are no longer kept.
    pub dropped: u64,
    pub output: Vec<Output>,
    /// Set once the command has ended and `output` holds the last of its output.
    pub ending: Option<Ending>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub exit: Exit,
    pub timed_out: bool,
}
