//! Commands and terminals.

mod launch;
mod reaper;
mod running;
mod service;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_protocol::connect::Code;
use aenv_protocol::process::{Event, Selector, Start};
use rustix::process::{Pid, Signal};
use tokio::sync::mpsc;

use self::reaper::Reaper;
use self::running::Process;
pub(crate) use self::service::routes;
use crate::account::Caller;
use crate::journal::Journal;
use crate::lock;
use crate::rpc::{Error, Result};

/// How long a client that connects late can still learn of an exit.
const REMEMBER_EXITS: Duration = Duration::from_secs(30);

/// The processes that clients started.
pub(crate) struct Processes {
    reaper: Reaper,
    journal: Journal,
    by_pid: Arc<Mutex<BTreeMap<u32, Arc<Process>>>>,
}

impl Processes {
    pub(crate) fn start(journal: Journal) -> io::Result<Self> {
        Ok(Self { reaper: Reaper::start()?, journal, by_pid: Arc::default() })
    }

    /// Starts a process, with a listener that misses nothing.
    fn spawn(
        &self,
        request: Start,
        caller: &Caller,
        env: &BTreeMap<String, String>,
        limit: Option<Duration>,
    ) -> Result<(Arc<Process>, mpsc::Receiver<Event>)> {
        let launched = launch::launch(&request, caller, env)?;
        let (exit, ends_all) = (self.reaper.expect(launched.pid), request.ends_all);
        let exit = async move {
            let exit = exit.await.unwrap_or_default();
            if ends_all {
                // To `kill`, the group of PID 1 is everyone else. It fails if there is no one.
                let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
            }
            exit
        };
        let process = Arc::new(Process::new(request, launched.pid, launched.input, launched.terminal));
        let events = process.listen();
        lock(&self.by_pid).insert(process.pid(), process.clone());

        let (pid, config) = (process.pid(), &process.config);
        self.journal.note(&format!("process {pid} started: {} {}", config.cmd, config.args.join(" ")));

        let (by_pid, journal, supervised) = (self.by_pid.clone(), self.journal.clone(), process.clone());
        tokio::spawn(async move {
            let exit = supervised.supervise(launched.outputs, exit, limit).await;
            journal.note(&format!("process {pid} ended: {}", exit.status));
            supervised.announce(exit).await;
            tokio::time::sleep(REMEMBER_EXITS).await;
            // The number may have gone to a newer process.
            lock(&by_pid).retain(|_, process| !Arc::ptr_eq(process, &supervised));
        });
        Ok((process, events))
    }

    fn running(&self) -> Vec<Arc<Process>> {
        lock(&self.by_pid).values().filter(|process| !process.has_ended()).cloned().collect()
    }

    /// Prefers a running process to one that has just ended.
    fn find(&self, selector: &Selector) -> Result<Arc<Process>> {
        let by_pid = lock(&self.by_pid);
        let matching = by_pid.values().filter(|process| match selector {
            Selector::Pid(pid) => process.pid() == *pid,
            Selector::Tag(tag) => process.tag.as_ref() == Some(tag),
        });
        matching.min_by_key(|process| process.has_ended()).cloned().ok_or_else(|| not_found(selector))
    }

    fn find_running(&self, selector: &Selector) -> Result<Arc<Process>> {
        Some(self.find(selector)?).filter(|process| !process.has_ended()).ok_or_else(|| not_found(selector))
    }
}

fn not_found(selector: &Selector) -> Error {
    match selector {
        Selector::Pid(pid) => Error::new(Code::NotFound, format!("process with pid {pid} not found")),
        Selector::Tag(tag) => Error::new(Code::NotFound, format!("process with tag {tag:?} not found")),
    }
}
