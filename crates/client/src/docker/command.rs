//! `aenv with-docker` and `aenv docker-socket`.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, getpgrp, kill_process};
use tokio::signal::unix::{SignalKind, signal};

use super::engine::Engine;
use super::links::Links;
use super::records::Records;
use super::routes::Relay;
use super::socket::Socket;
use crate::Credentials;
use crate::credentials::shell_word;
use crate::output::print;

/// With these, Docker's CLI and Compose build through the Engine API and not through BuildKit.
const SETTINGS: [(&str, &str); 2] = [("DOCKER_BUILDKIT", "0"), ("COMPOSE_BAKE", "false")];
/// Each of these would send a client to another engine, or make it speak TLS to the socket.
const OVERRIDES: [&str; 4] = ["DOCKER_CONTEXT", "DOCKER_TLS", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH"];
/// Some harnesses leave a `docker stop` running in the background as they exit. It gets this long to connect.
const CLEANUP_GRACE: Duration = Duration::from_secs(1);

async fn open(credentials: &Credentials, path: &Path) -> Result<(Arc<Relay>, Socket)> {
    let engine = Engine(credentials.connect()?);
    let links = Links::new(engine.clone(), Records::open(credentials)?);
    let relay = Arc::new(Relay::new(engine, links));
    let socket = Socket::serve(path, relay.clone())?;
    relay.links.adopt().await?;
    Ok((relay, socket))
}

pub(crate) async fn with_docker(credentials: &Credentials, argv: &[OsString]) -> Result<ExitCode> {
    let (program, arguments) = argv.split_first().context("give a command to run")?;
    let directory = tempfile::Builder::new().prefix("aenv-").tempdir()?;
    let path = directory.path().join("docker.sock");
    let (relay, socket) = open(credentials, &path).await?;

    let [interrupts, terminations, hang_ups] =
        [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup()].map(signal);
    let (mut interrupts, mut terminations, mut hang_ups) = (interrupts?, terminations?, hang_ups?);
    let mut command = Command::new(program);
    command.args(arguments).env("DOCKER_HOST", format!("unix://{}", path.display())).envs(SETTINGS);
    for name in OVERRIDES {
        command.env_remove(name);
    }
    let mut child = match command.spawn() {
        Ok(child) => child,
        Err(error) => {
            eprintln!("aenv: cannot run {}: {error}", program.display());
            return Ok(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }.into());
        }
    };
    // Only now, so that the command keeps the user's limit.
    make_room_for_connections();
    let pid = Pid::from_child(&child);
    let mut exit = tokio::task::spawn_blocking(move || child.wait());
    // The relay outlives these signals, because the command needs it to clean up.
    let status = loop {
        let signal = tokio::select! {
            status = &mut exit => break status??,
            _ = interrupts.recv() => if has_terminal() { continue } else { Signal::INT },
            _ = terminations.recv() => Signal::TERM,
            _ = hang_ups.recv() => Signal::HUP,
        };
        let _ = kill_process(pid, signal);
    };

    let grace = if Path::new(program).ends_with("docker") { Duration::ZERO } else { CLEANUP_GRACE };
    tokio::select! {
        () = socket.until_unused_for(grace) => {}
        _ = interrupts.recv() => {}
        _ = terminations.recv() => {}
    }
    relay.links.finish().await;
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    Ok(code.and_then(|code| u8::try_from(code).ok()).unwrap_or(1).into())
}

/// Each running command takes two descriptors. If the limit cannot be raised, fewer can run at once.
fn make_room_for_connections() {
    let _ = aenv_host::raise_file_limit();
}

/// A terminal sends its interrupt to the command too, and a second one would cut the command's cleanup short.
fn has_terminal() -> bool {
    std::fs::File::open("/dev/tty")
        .is_ok_and(|terminal| rustix::termios::tcgetpgrp(terminal) == Ok(getpgrp()))
}

pub(crate) async fn serve_socket(credentials: &Credentials, path: &Path) -> Result<()> {
    let (mut interrupts, mut terminations) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    make_room_for_connections();
    credentials.connect()?.get(&["aenv", "v1", "info"]).await?;
    let path = std::path::absolute(path)?;
    let (relay, _socket) = open(credentials, &path).await?;
    let host = format!("unix://{}", path.display());
    let exports = [("DOCKER_HOST", host.as_str())].into_iter().chain(SETTINGS);
    print(
        &Vec::from_iter(exports.map(|(name, value)| format!("export {name}={}", shell_word(value))))
            .join("\n"),
    )?;
    tokio::select! {
        _ = interrupts.recv() => {}
        _ = terminations.recv() => {}
    }
    relay.links.finish().await;
    Ok(())
}
