//! `aenv exec --key`: a program that runs once, and whose output outlasts any connection.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use aenv_messages::{Command, CommandProgress};
use anyhow::{Context, Result};
use reqwest::{Method, StatusCode};

use super::exec::show;
use super::table::as_text;
use super::{Connection, lookup};
use crate::cli::Exec;

/// Longer than the server takes to answer. A connection may die without a word.
const REPLY_PATIENCE: Duration = Duration::from_secs(90);
/// Enough for a server to restart.
const PATIENCE: Duration = Duration::from_secs(120);
const PASSING: [StatusCode; 4] = [
    StatusCode::TOO_MANY_REQUESTS,
    StatusCode::BAD_GATEWAY,
    StatusCode::SERVICE_UNAVAILABLE,
    StatusCode::GATEWAY_TIMEOUT,
];

pub(super) async fn exec(server: &Connection, request: Exec) -> Result<ExitCode> {
    let Exec { key, offset, command: argv, env, cwd, user, sandbox, .. } = request;
    let (key, env) = (key.unwrap_or_default(), Some(env.into_iter().collect()));
    let mut command = Command { key, argv, env, cwd, user, timeout: None, offset };
    let id = lookup::sandbox(server, &sandbox).await?;
    loop {
        let progress = match (poll(server, &id, &command).await, command.offset) {
            (outcome, Some(offset @ 1..)) => {
                outcome.context(format!("to go on, repeat this with --offset {offset}"))
            }
            (outcome, _) => outcome,
        };
        let CommandProgress { dropped_bytes, output, offset, exit } = progress?;
        if dropped_bytes > 0 {
            eprintln!(
                "aenv: {dropped_bytes} bytes of output are missing here, because they are no longer kept"
            );
        }
        output.iter().try_for_each(show)?;
        command.offset = Some(offset);
        if let Some(exit) = exit {
            if exit.timed_out || exit.status.starts_with("unknown") {
                eprintln!(
                    "aenv: its status is {}",
                    if exit.timed_out { "that of a timeout".into() } else { as_text(&exit.status) }
                );
            }
            return Ok(exit.code.into());
        }
    }
}

/// Repeats the request for as long as its failures may pass.
async fn poll(server: &Connection, id: &str, command: &Command) -> Result<CommandProgress> {
    let (mut failing_since, mut has_connected) = (None, command.offset.is_some());
    loop {
        let request = server.request(Method::POST, &["aenv", "v1", "sandboxes", id, "commands"]);
        let failure = match server.exchange(request.json(command).timeout(REPLY_PATIENCE)).await {
            Ok(response) if response.status().is_success() => match response.json().await {
                Ok(progress) => return Ok(progress),
                Err(error) => error.into(),
            },
            Ok(response) if PASSING.contains(&response.status()) => server.refusal(response).await,
            Ok(response) => return Err(server.refusal(response).await),
            Err(error) if !has_connected && error.downcast_ref().is_some_and(reqwest::Error::is_connect) => {
                return Err(error);
            }
            Err(error) => error,
        };
        let waited = failing_since.get_or_insert_with(Instant::now).elapsed();
        if waited > PATIENCE {
            return Err(failure);
        }
        has_connected = true;
        tokio::time::sleep((waited / 4).clamp(Duration::from_millis(20), Duration::from_secs(1))).await;
    }
}
