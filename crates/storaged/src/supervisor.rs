//! Starts the volume server, and a successor whenever it dies.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_host::{Process, last_words};
use tokio::sync::watch;

use crate::client::exchange;
use crate::wire::{Request, socket_in};
use crate::{Status, keeper};

/// More deaths than this in a minute, and its VMs would only hang.
const MAX_DEATHS: usize = 30;
const AFTER_A_FAILED_START: Duration = Duration::from_millis(500);

/// The latest server, or the last words of one that has no successor.
pub(crate) type Incumbent = Result<Arc<Process>, String>;

pub(crate) struct Supervisor {
    pub(crate) directory: PathBuf,
    pub(crate) command: Command,
}

impl Supervisor {
    /// The server that runs already, or else one that has taken over from a dead one.
    pub(crate) async fn find(&mut self) -> io::Result<Option<Process>> {
        let _only_one_starts_it = self.take_turn().await?;
        let keeper = keeper::socket_in(&self.directory);
        for _ in 0..MAX_DEATHS {
            if let Some(process) = Process::listening_on(&socket_in(&self.directory)).await? {
                return Ok(Some(process));
            }
            if Process::listening_on(&keeper).await?.is_none() {
                return Ok(None);
            }
            match self.start().await {
                Ok(process) => return Ok(Some(process)),
                Err(error) => tracing::error!("{error}"),
            }
            tokio::time::sleep(AFTER_A_FAILED_START).await;
        }
        self.give_up().await.map(|()| None)
    }

    pub(crate) async fn start(&mut self) -> io::Result<Process> {
        std::fs::create_dir_all(&self.directory)?;
        let (socket, log) = (socket_in(&self.directory), self.log());
        aenv_host::log_to(&mut self.command, &log)?;
        let process = Process::spawn(&mut self.command)?;
        // Or the command would hold the log open.
        self.command.stdout(Stdio::null()).stderr(Stdio::null());
        if process.connect(&socket).await.is_ok()
            && exchange::<Status>(&socket, &Request::Status).await.is_ok()
        {
            return Ok(process);
        }
        process.exited().await;
        Err(io::Error::other(format!("the volume server did not start: {}", last_words(&log))))
    }

    pub(crate) fn supervise(mut self, process: Process) -> watch::Receiver<Incumbent> {
        let mut process = Arc::new(process);
        let (incumbent, receiver) = watch::channel(Ok(process.clone()));
        tokio::spawn(async move {
            let mut deaths = VecDeque::new();
            loop {
                process.exited().await;
                let words = last_words(&self.log());
                deaths.retain(|when: &Instant| when.elapsed() < Duration::from_secs(60));
                deaths.push_back(Instant::now());
                let successor = if deaths.len() > MAX_DEATHS {
                    self.give_up().await.map(|()| None)
                } else {
                    self.find().await
                };
                let Ok(Some(successor)) = successor else { return incumbent.send(Err(words)) };
                tracing::warn!("the volume server died, and another has taken over. {words}");
                process = Arc::new(successor);
                incumbent.send(Ok(process.clone()))?;
            }
        });
        receiver
    }

    /// After a reload, the old API server watches the volume server too, until it exits.
    async fn take_turn(&self) -> io::Result<File> {
        std::fs::create_dir_all(&self.directory)?;
        let turn = File::create(self.directory.join("supervisor"))?;
        tokio::task::spawn_blocking(|| turn.lock().map(|()| turn)).await?
    }

    /// Without the keeper the mount is cut off, and what waits on it can be killed.
    async fn give_up(&self) -> io::Result<()> {
        if let Some(keeper) = Process::listening_on(&keeper::socket_in(&self.directory)).await? {
            keeper.kill().await;
        }
        Ok(())
    }

    fn log(&self) -> PathBuf {
        self.directory.join("log")
    }
}
