//! Connects to dockerd. It waits for one that a user is starting, or else starts one.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use aenv_guest_protocol::DEFAULT_PATH;
use aenv_sync::blocking;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::error::Context;
use crate::init;
use crate::journal::Journal;
use crate::os::children;

/// Where clients look for the engine.
pub(super) const SOCKET: &str = "/var/run/docker.sock";
/// The same path as in Docker's own init script.
const LOG: &str = "/var/log/docker.log";
const OWN_SOCKET: &str = "/var/run/docker/engine.sock";
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Enough for a busy, emulated host.
const START_TIMEOUT: Duration = Duration::from_secs(300);
/// dockerd exits if its containerd has not answered in this time, which a busy host can exceed.
const CONTAINERD_TIMEOUT: Duration = Duration::from_secs(15);

pub(super) struct Engine {
    pub(super) program: PathBuf,
    pub(super) journal: Journal,
    /// A dockerd that a user starts replaces the agent's socket with its own, which shows as a change of inode.
    pub(super) agent_socket_inode: u64,
}

impl Engine {
    /// Success does not mean that the engine is ready: it listens long before it answers.
    pub(super) async fn connect(&self) -> io::Result<UnixStream> {
        let is_replaced = fs::metadata(SOCKET).is_ok_and(|socket| socket.ino() != self.agent_socket_inode);
        UnixStream::connect(if is_replaced { SOCKET } else { OWN_SOCKET }).await
    }

    pub(super) async fn bring_up(&self) -> io::Result<()> {
        let silent = |_| Err(io::Error::other(format!("dockerd does not answer on {SOCKET}: see {LOG}")));
        let outcome = tokio::time::timeout(START_TIMEOUT, self.start_and_wait()).await.unwrap_or_else(silent);
        outcome.inspect_err(|error| self.journal.warn(&error.to_string()))
    }

    async fn start_and_wait(&self) -> io::Result<()> {
        let mut started_at = None;
        while self.ping().await.is_err() {
            if !is_running() {
                // An engine that has exited sooner than that would only fail again.
                if started_at.replace(Instant::now()).is_some_and(|at| at.elapsed() < CONTAINERD_TIMEOUT) {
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

    /// dockerd starts containerd itself, as it does when a user runs it, so both ways use the same data.
    async fn start(&self) -> io::Result<()> {
        // The disk may be frozen, so the agent's only thread must not write to it.
        let log = blocking(|| {
            ["/var/log", "/var/run/docker"].into_iter().try_for_each(fs::create_dir_all)?;
            File::options().create(true).append(true).open(LOG)
        });
        let log = log.await?;
        let mut command = Command::new(&self.program);
        init::expose_to_oom_killer(&mut command);
        // dockerd refuses to start if both a flag and its configuration file name its sockets.
        if !is_configured("hosts") {
            command.arg(format!("--host=unix://{OWN_SOCKET}"));
        }
        command.env_clear().env("PATH", DEFAULT_PATH).env("HOME", "/root").current_dir("/").process_group(0);
        let pid = command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log).spawn()?.id();
        self.journal.info(&format!("process {pid} started: dockerd, which logs to {LOG}"));
        Ok(())
    }
}

fn is_configured(key: &str) -> bool {
    let config = fs::read("/etc/docker/daemon.json").unwrap_or_default();
    serde_json::from_slice::<serde_json::Value>(&config).is_ok_and(|config| config.get(key).is_some())
}

/// Whether any dockerd is running, whoever started it.
fn is_running() -> bool {
    let is_engine = |process: PathBuf| {
        fs::read(process.join("comm")).is_ok_and(|name| name == b"dockerd\n")
            // A zombie has no `exe` link.
            && process.join("exe").read_link().is_ok()
    };
    children("/proc").any(is_engine)
}
