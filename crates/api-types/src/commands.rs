//! Commands that run once for each key.

use std::collections::BTreeMap;
use std::num::NonZeroU32;

use aenv_guest_protocol::process::Output;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Command {
    /// Repeating it never runs the command again. It is refused with another `argv`, `env`, `cwd` or `user`.
    #[schema(min_length = 1, max_length = 255)]
    pub key: String,
    /// The program and its arguments, with no shell between.
    #[schema(min_items = 1)]
    pub argv: Vec<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// In seconds that the sandbox runs, after which the command is killed.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub timeout: Option<NonZeroU32>,
    /// That of the last reply. Only a request with none can start the command.
    pub offset: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandProgress {
    /// Between the offset that was asked for and `output`. They are no longer kept.
    pub dropped_bytes: u64,
    /// In order, each `{"stdout": BASE64}` or `{"stderr": BASE64}`.
    #[schema(value_type = Vec<BTreeMap<String, String>>)]
    pub output: Vec<Output>,
    /// For the next request. It counts the bytes of both outputs together.
    pub offset: u64,
    /// Once the command has ended, and no output is left.
    pub exit: Option<CommandExit>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandExit {
    /// As a shell gives it: 128 plus the number of a signal. It is 255 if the sandbox lost its memory meanwhile.
    pub code: u8,
    /// The same in words.
    pub status: String,
    pub timed_out: bool,
}
