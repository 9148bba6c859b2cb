//! Getting an engine to answer: the one that a user is starting, or else a new one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use aenv_guest_protocol::DEFAULT_PATH;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::SOCKET;
use crate::Context;
use crate::journal::Journal;

/// Where Docker's own init script puts it.
const LOG: &str = "/var/log/docker.log";
const OWN_SOCKET: &str = "/var/run/docker/engine.sock";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Enough for a busy, emulated host.
const TIMEOUT: Duration = Duration::from_secs(300);

pub(super) struct Engine {
    pub(super) program: PathBuf,
    pub(super) journal: Journal,
    /// The inode of the agent's socket. An engine that is told of no other puts its own in that one's place.
    pub(super) stand_in: u64,
}

impl Engine {
    /// An engine listens long before it answers.
    pub(super) async fn connect(&self) -> io::Result<UnixStream> {
        let is_replaced = fs::metadata(SOCKET).is_ok_and(|socket| socket.ino() != self.stand_in);
        UnixStream::connect(if is_replaced { SOCKET } else { OWN_SOCKET }).await
    }

    pub(super) async fn bring_up(&self) -> io::Result<()> {
        let silent = |_| Err(io::Error::other(format!("dockerd runs, but does not answer on {SOCKET}")));
        let outcome = tokio::time::timeout(TIMEOUT, self.start_and_wait()).await.unwrap_or_else(silent);
        outcome.inspect_err(|error| self.journal.warn(&error.to_string()))
    }

    async fn start_and_wait(&self) -> io::Result<()> {
        let mut has_tried = false;
        while self.ping().await.is_err() {
            if !is_running() {
                if std::mem::replace(&mut has_tried, true) {
                    return Err(io::Error::other(format!("dockerd did not start: see {LOG}")));
                }
                self.start().await.context("start dockerd")?;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    async fn ping(&self) -> io::Result<()> {
        let mut engine = self.connect().await?;
        engine.write_all(b"HEAD /_ping HTTP/1.0\r\n\r\n").await?;
        engine.read_u8().await.map(drop)
    }

    /// It starts containerd itself, as it does when a user runs it, so both find the same data.
    async fn start(&self) -> io::Result<()> {
        // Off this thread, because the disk may be frozen.
        let log = tokio::task::spawn_blocking(|| {
            ["/var/log", "/var/run/docker"].into_iter().try_for_each(fs::create_dir_all)?;
            File::options().create(true).append(true).open(LOG)
        });
        let (log, mut command) = (log.await??, Command::new(&self.program));
        // It refuses to be told twice.
        if !is_configured("hosts") {
            command.arg(format!("--host=unix://{OWN_SOCKET}"));
        }
        command.env_clear().env("PATH", DEFAULT_PATH).env("HOME", "/root").current_dir("/").process_group(0);
        let pid = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?.id();
        self.journal.note(&format!("process {pid} started: dockerd, which logs to {LOG}"));
        Ok(())
    }
}

fn is_configured(key: &str) -> bool {
    let config = fs::read("/etc/docker/daemon.json").unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&config).is_ok_and(|config| config.get(key).is_some())
}

/// Whoever started it.
fn is_running() -> bool {
    let is_engine = |process: fs::DirEntry| {
        fs::read(process.path().join("comm")).is_ok_and(|name| name == b"dockerd\n")
            // One that has ended, and that its parent has not collected, has none.
            && process.path().join("exe").read_link().is_ok()
    };
    fs::read_dir("/proc").into_iter().flatten().flatten().any(is_engine)
}
