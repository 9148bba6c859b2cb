//! Commands that run once for each key. A reply is short and whole, so a broken connection costs only a repeat.

use std::time::Duration;

use aenv_api_types::{Command, CommandExit, CommandProgress};
use aenv_guest_protocol::keyed::{self, Ending};
use aenv_guest_protocol::process::Config;
use axum::Json;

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
