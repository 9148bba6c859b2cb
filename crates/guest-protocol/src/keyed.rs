//! Commands that run once for each key. A caller repeats one request, with a growing offset, until it has the ending.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::process::{Config, Exit, Output};

/// Takes a [`Command`], and gives its [`Progress`].
pub const PATH: &str = "/aenv/v1/command";
/// By this variable of a command, E2B's clients give it a key.
pub const VARIABLE: &str = "AENV_KEY";
/// How long a request waits for news. One with no offset hardly does, so that its caller soon has one.
pub const FIRST_WAIT: Duration = Duration::from_millis(250);
pub const MAX_WAIT: Duration = Duration::from_secs(20);

#[derive(Serialize, Deserialize)]
pub struct Command {
    pub key: String,
    pub process: Config,
    pub user: Option<String>,
    /// After which it is killed.
    pub limit: Option<Duration>,
    /// How many bytes of its two outputs, together, the caller has. With one, the key must be known: a caller that
    /// follows a command through a rollback must not start it anew.
    pub offset: Option<u64>,
}

#[derive(Serialize, Deserialize)]
pub struct Progress {
    /// The bytes between the offset and `output`, which are no longer kept.
    pub dropped: u64,
    pub output: Vec<Output>,
    /// Once no output is left.
    pub ending: Option<Ending>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Ending {
    pub exit: Exit,
    pub timed_out: bool,
}
