//! Commands that run once for each key. A reply is short and whole, so a broken connection costs only a repeat.

use std::time::Duration;

use aenv_api_types::{Command, CommandExit, CommandProgress};
use aenv_guest_protocol::keyed::{self, Limits};
use aenv_guest_protocol::process::Config;
use axum::Json;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::extract::{Body, SandboxPath};
use crate::{Caller, Error, Result};

/// Run a command unless its key has, and wait up to 20 seconds for output or its end
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/commands", request_body = Command,
    responses((status = 200, description = "Repeat the request with this `offset` until there is an `exit`", body = CommandProgress)))]
pub(super) async fn run_once(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(request): Body<Command>,
) -> Result<Json<CommandProgress>> {
    let limits = Limits {
        memory_bytes: request.max_memory_mib.map(|mib| u64::from(mib.get()) << 20),
        cpu_time: request.max_cpu_seconds.map(|seconds| Duration::from_secs(seconds.get().into())),
        output_bytes: request.max_output_bytes.map(Into::into),
    };
    let Command { key, argv, env, cwd, user, timeout, offset, .. } = request;
    let mut argv = argv.into_iter();
    let cmd = argv.next().ok_or_else(|| Error::invalid("argv is empty: name a program to run"))?;
    let process = Config { cmd, args: argv.collect(), envs: env.unwrap_or_default(), cwd };
    let limit = timeout.map(|seconds| Duration::from_secs(seconds.get().into()));

    let command = keyed::Command { key, process, user, limit, offset, limits, id: None };
    let keyed::Progress { dropped, output, ending, .. } = caller.sandboxes.run_once(&id, command).await?;
    let length: u64 = output.iter().map(|piece| piece.bytes().len() as u64).sum();
    let exit = ending.map(CommandExit::from);
    let offset = offset.unwrap_or(0).saturating_add(dropped).saturating_add(length);
    Ok(Json(CommandProgress { dropped_bytes: dropped, output, offset, exit }))
}

#[derive(Deserialize, ToSchema)]
pub(super) struct CommandKey {
    #[schema(min_length = 1, max_length = 255)]
    key: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Killed {
    was_running: bool,
}

/// Kill the command that has a key; a key that has started nothing is used up
#[utoipa::path(post, path = "/aenv/v1/sandboxes/{id}/commands/kill", request_body = CommandKey,
    responses((status = 200, description = "The command has ended", body = Killed)))]
pub(super) async fn kill_command(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Body(CommandKey { key }): Body<CommandKey>,
) -> Result<Json<Killed>> {
    Ok(Json(Killed { was_running: caller.sandboxes.kill_command(&id, &key).await? }))
}
