//! Commands that run once for each key. A reply is short and whole, so a broken connection costs only a repeat.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use aenv_protocol::keyed::{self, Ending};
use aenv_protocol::process::{Config, Output};
use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Body, SandboxId};
use crate::{Caller, Error, Result};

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

/// Run a command unless its key has, and wait up to 20 seconds for output or its end
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/commands", params(("id" = String, Path)), request_body = Command,
    responses((status = 200, description = "Repeat the request with this `offset` until there is an `exit`", body = CommandProgress)))]
pub(super) async fn run_once(
    caller: Caller,
    SandboxId(id): SandboxId,
    Body(request): Body<Command>,
) -> Result<Json<CommandProgress>> {
    let Command { key, argv, env, cwd, user, timeout, offset } = request;
    let mut argv = argv.into_iter();
    let cmd = argv.next().ok_or_else(|| Error::invalid("argv is empty: name a program to run"))?;
    let process = Config { cmd, args: argv.collect(), envs: env.unwrap_or_default(), cwd };
    let limit = timeout.map(|seconds| Duration::from_secs(seconds.get().into()));

    let command = keyed::Command { key, process, user, limit, offset };
    let keyed::Progress { dropped, output, ending } = caller.sandboxes.run_once(&id, &command).await?;
    let length: u64 = output.iter().map(|piece| piece.bytes().len() as u64).sum();
    let exit = ending.map(|Ending { exit, timed_out }| CommandExit {
        code: exit.shell_status(),
        status: exit.status,
        timed_out,
    });
    let offset = offset.unwrap_or(0).saturating_add(dropped).saturating_add(length);
    Ok(Json(CommandProgress { dropped_bytes: dropped, output, offset, exit }))
}
