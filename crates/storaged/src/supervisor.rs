//! Starts the storage daemon, and a successor whenever it dies.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_host::{Process, log_tail};
use aenv_sync::blocking;
use tokio::sync::watch;

use crate::wire::{self, Request, socket_in};
use crate::{Status, fd_holder};

/// After more deaths than this in a minute the supervisor gives up, because the VMs would only hang.
const MAX_DEATHS: usize = 30;
const RETRY_INTERVAL: Duration = Duration::from_millis(500);

/// The current daemon, or the end of the log of one that has no successor.
pub(crate) type Incumbent = Result<Arc<Process>, String>;

pub(crate) struct Supervisor {
    pub(crate) directory: PathBuf,
    pub(crate) command: Command,
}

impl Supervisor {
    /// Finds the running daemon, or starts a successor if a dead one left an FD holder. Otherwise returns `None`.
    pub(crate) async fn find(&mut self) -> io::Result<Option<Process>> {
        let _only_one_starts_it = self.take_turn().await?;
        let fd_holder = fd_holder::socket_in(&self.directory);
        for _ in 0..MAX_DEATHS {
            if let Some(process) = Process::listening_on(&socket_in(&self.directory)).await? {
                return Ok(Some(process));
            }
            if Process::listening_on(&fd_holder).await?.is_none() {
                return Ok(None);
            }
            match self.start().await {
                Ok(process) => return Ok(Some(process)),
                Err(error) => tracing::error!("{error}"),
            }
            tokio::time::sleep(RETRY_INTERVAL).await;
        }
        self.give_up().await.map(|()| None)
    }

    pub(crate) async fn start(&mut self) -> io::Result<Process> {
        std::fs::create_dir_all(&self.directory)?;
        let socket = socket_in(&self.directory);
        let log = self.log();
        aenv_host::log_to(&mut self.command, &log)?;
        let process = Process::spawn(&mut self.command)?;
        // Otherwise the command would hold the log open.
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
        let status = async { wire::read_reply::<Status>(Request::Status.send(&socket).await?).await };
        if process.connect(&socket).await.is_ok() && status.await.is_ok() {
            return Ok(process);
        }
        process.exited().await;
        Err(io::Error::other(format!("the storage daemon did not start: {}", log_tail(&log))))
    }

    pub(crate) fn supervise(mut self, process: Process) -> watch::Receiver<Incumbent> {
        let mut process = Arc::new(process);
        let (incumbent, receiver) = watch::channel(Ok(process.clone()));
        tokio::spawn(async move {
            let mut deaths = VecDeque::new();
            loop {
                process.exited().await;
                let log_tail = log_tail(&self.log());
                deaths.retain(|when: &Instant| when.elapsed() < Duration::from_secs(60));
                deaths.push_back(Instant::now());
                let successor = if deaths.len() > MAX_DEATHS {
                    self.give_up().await.map(|()| None)
                } else {
                    self.find().await
                };
                let Ok(Some(successor)) = successor else { return incumbent.send(Err(log_tail)) };
                tracing::warn!("the storage daemon died, and another has taken over. {log_tail}");
                process = Arc::new(successor);
                incumbent.send(Ok(process.clone()))?;
            }
        });
        receiver
    }

    /// Takes a lock, because after a reload the old API server also supervises the daemon until it exits.
    async fn take_turn(&self) -> io::Result<File> {
        std::fs::create_dir_all(&self.directory)?;
        let turn = File::create(self.directory.join("supervisor"))?;
        blocking(|| turn.lock().map(|()| turn)).await
    }

    /// Kills the FD holder. That aborts the FUSE connection, so that the VMMs which wait on it can be killed.
    async fn give_up(&self) -> io::Result<()> {
        if let Some(fd_holder) = Process::listening_on(&fd_holder::socket_in(&self.directory)).await? {
            fd_holder.kill().await;
        }
        Ok(())
    }

    fn log(&self) -> PathBuf {
        self.directory.join("log")
    }
}
