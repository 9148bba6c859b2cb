//! Commands that run once for each key.

use std::collections::BTreeMap;
use std::num::{NonZeroU32, NonZeroU64};

use aenv_guest_protocol::keyed::Ending;
use aenv_guest_protocol::process::Output;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Command {
    /// A repeated key never runs the command again, and is refused with another `argv`, `env`, `cwd` or `user`.
    #[schema(min_length = 1, max_length = 255)]
    pub key: String,
    /// The program and its arguments, with no shell between.
    #[schema(min_items = 1)]
    pub argv: Vec<String>,
    pub env: Option<BTreeMap<String, String>>,
    pub cwd: Option<String>,
    pub user: Option<String>,
    /// The command is killed after this many seconds, counted while the sandbox runs.
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub timeout: Option<NonZeroU32>,
    /// The command is killed if its processes together need more memory than this.
    #[serde(rename = "maxMemoryMB", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub max_memory_mib: Option<NonZeroU32>,
    /// It is killed once its processes together have used this much CPU time.
    #[serde(rename = "maxCpuSeconds", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u32>, minimum = 1)]
    pub max_cpu_seconds: Option<NonZeroU32>,
    /// It is killed if its two outputs together are longer. Their start is kept.
    #[serde(rename = "maxOutputBytes", skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<u64>, minimum = 1)]
    pub max_output_bytes: Option<NonZeroU64>,
    /// The `offset` of the last reply. Only a request without one can start the command.
    pub offset: Option<u64>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandProgress {
    /// How many bytes between the requested offset and `output` are no longer kept.
    pub dropped_bytes: u64,
    /// The output in order. Each item is `{"stdout": BASE64}` or `{"stderr": BASE64}`.
    #[schema(value_type = Vec<BTreeMap<String, String>>)]
    pub output: Vec<Output>,
    /// The offset for the next request. It counts the bytes of stdout and stderr together.
    pub offset: u64,
    /// Set once the command has ended and no output is left.
    pub exit: Option<CommandExit>,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandExit {
    /// The exit code, or 128 plus a signal's number. It is 255 if the sandbox lost its memory meanwhile.
    pub code: u8,
    /// The exit status in words.
    pub status: String,
    pub timed_out: bool,
    /// `memory`, `cpu` or `output`, if it was killed for that limit.
    pub exceeded: Option<String>,
    #[serde(flatten)]
    pub usage: CommandUsage,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct CommandUsage {
    pub seconds: Option<f64>,
    /// That of the command, and of the processes that it has waited for.
    pub cpu_seconds: Option<f64>,
    /// That of the largest of those processes.
    pub peak_memory_bytes: Option<u64>,
}

impl From<Ending> for CommandExit {
    fn from(ending: Ending) -> Self {
        let exit = ending.effective_exit();
        let usage = CommandUsage {
            seconds: ending.usage.map(|usage| usage.time.as_secs_f64()),
            cpu_seconds: ending.usage.map(|usage| usage.cpu_time.as_secs_f64()),
            peak_memory_bytes: ending.usage.map(|usage| usage.peak_memory_bytes),
        };
        let exceeded = ending.exceeded.map(|limit| limit.name().into());
        Self { code: exit.shell_status(), status: exit.status, timed_out: ending.timed_out, exceeded, usage }
    }
}
