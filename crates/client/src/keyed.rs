//! `aenv exec --key`: a program that runs once, and whose output outlasts any connection.

use std::process::ExitCode;

use aenv_api_types::{Command, CommandProgress};
use aenv_types::random_hex;
use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::json;

use crate::cli::Exec;
use crate::connection::Connection;
use crate::exec::show;
use crate::lookup;
use crate::output::as_text;
use crate::retry::with_retries;

pub(super) async fn exec(server: &Connection, request: Exec) -> Result<ExitCode> {
    let env = Some(request.variables().collect());
    let Exec { key, offset, command: argv, cwd, user, sandbox, limits, .. } = request;
    let has_key = key.is_some();
    let key = key.unwrap_or_else(|| random_hex(16));
    let mut command = Command {
        key,
        argv,
        env,
        cwd,
        user,
        timeout: limits.timeout,
        max_memory_mib: limits.max_memory,
        max_cpu_seconds: limits.max_cpu,
        max_output_bytes: limits.max_output,
        offset,
    };
    let id = lookup::sandbox(server, &sandbox).await?;
    loop {
        let mut progress = poll(server, &id, &command).await;
        if let Some(offset @ 1..) = command.offset.filter(|_| has_key) {
            progress = progress.context(format!("to go on, repeat this with --offset {offset}"));
        }
        let CommandProgress { dropped_bytes: dropped, output, offset, exit } = progress?;
        if dropped > 0 {
            eprintln!("aenv: {dropped} bytes of output are missing here, because they are no longer kept");
        }
        output.iter().try_for_each(show)?;
        command.offset = Some(offset);
        if let Some(exit) = exit {
            if let Some(limit) = &exit.exceeded {
                eprintln!("aenv: it was killed for its limit on {}", as_text(limit));
            } else if exit.timed_out || exit.status.starts_with("unknown") {
                let status = if exit.timed_out { "that of a timeout" } else { &exit.status };
                eprintln!("aenv: its status is {}", as_text(status));
            }
            return Ok(exit.code.into());
        }
    }
}

pub(super) async fn cancel(server: &Connection, sandbox: &str, key: &str) -> Result<()> {
    let id = lookup::sandbox(server, sandbox).await?;
    let reply =
        server.post(&["aenv", "v1", "sandboxes", &id, "commands", "kill"], &json!({"key": key})).await?;
    if reply["wasRunning"] == false {
        eprintln!("No program with this key was running.");
    }
    Ok(())
}

async fn poll(server: &Connection, id: &str, command: &Command) -> Result<CommandProgress> {
    let request = || server.request(Method::POST, &["aenv", "v1", "sandboxes", id, "commands"]).json(command);
    Ok(serde_json::from_slice(&with_retries(server, command.offset.is_some(), request).await?)?)
}
