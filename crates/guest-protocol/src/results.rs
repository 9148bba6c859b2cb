//! What the guest tells the host of commands, for the sandbox's record.
//!
//! The host gives each command an ID. Its result travels in the last message of the call that follows the command, so
//! the record costs no request of its own. The host asks at [`PATH`] only about commands that no call has followed.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::keyed::Ending;

/// Takes a list of commands' IDs, and returns the [`Results`] of those that the guest knows.
pub const PATH: &str = "/aenv/v1/results";
/// Carries the ID of a command that one of E2B's clients starts.
pub const ID_HEADER: &str = "aenv-command";
/// How much of the end of a command's output a result has.
pub const OUTPUT_KEPT: usize = 4 << 10;
pub const MAX_OOM_KILLS: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Results {
    pub commands: Vec<CommandResult>,
    /// The latest ones. The same may be reported again.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub oom_kills: Vec<OomKill>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CommandResult {
    pub id: String,
    /// A command that still runs has none.
    pub ending: Option<Ending>,
    /// The end of both outputs together, [redacted](crate::redact).
    pub output: String,
    pub output_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct OomKill {
    /// When the agent noticed, since the Unix epoch.
    pub at: Duration,
    pub count: u64,
}
