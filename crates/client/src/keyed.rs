//! `aenv exec --key`: a program that runs once, and whose output outlasts any connection.

use std::process::ExitCode;

use aenv_api_types::{Command, CommandProgress};
use anyhow::{Context, Result};
use reqwest::Method;

use crate::cli::Exec;
use crate::connection::Connection;
use crate::exec::show;
use crate::lookup;
use crate::output::as_text;
use crate::retry::with_retries;

pub(super) async fn exec(server: &Connection, request: Exec) -> Result<ExitCode> {
    let env = Some(request.variables().collect());
    let Exec { key, offset, command: argv, cwd, user, sandbox, .. } = request;
    let key = key.unwrap_or_default();
    let mut command = Command { key, argv, env, cwd, user, timeout: None, offset };
    let id = lookup::sandbox(server, &sandbox).await?;
    loop {
        let mut progress = poll(server, &id, &command).await;
        if let Some(offset @ 1..) = command.offset {
            progress = progress.context(format!("to go on, repeat this with --offset {offset}"));
        }
        let CommandProgress { dropped_bytes: dropped, output, offset, exit } = progress?;
        if dropped > 0 {
            eprintln!("aenv: {dropped} bytes of output are missing here, because they are no longer kept");
        }
        output.iter().try_for_each(show)?;
        command.offset = Some(offset);
        if let Some(exit) = exit {
            if exit.timed_out || exit.status.starts_with("unknown") {
                let status = if exit.timed_out { "that of a timeout" } else { &exit.status };
                eprintln!("aenv: its status is {}", as_text(status));
            }
            return Ok(exit.code.into());
        }
    }
}

async fn poll(server: &Connection, id: &str, command: &Command) -> Result<CommandProgress> {
    let request = || server.request(Method::POST, &["aenv", "v1", "sandboxes", id, "commands"]).json(command);
    Ok(serde_json::from_slice(&with_retries(server, command.offset.is_some(), request).await?)?)
}
