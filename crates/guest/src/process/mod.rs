//! Commands and terminals.

mod backlog;
mod keys;
mod launch;
mod output;
mod reaper;
mod receipts;
mod running;
mod service;

use std::collections::BTreeMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::process::{Selector, Start};
use rustix::process::{Pid, Signal};

use self::keys::Key;
use self::reaper::Reaper;
pub(crate) use self::receipts::Link;
use self::running::Process;
pub(crate) use self::service::routes;
use crate::account::Caller;
use crate::journal::Journal;
use crate::lock;
use crate::rpc::{Error, Result};

/// Of the processes that have ended, the latest stay for clients that come late, within both of these.
const MAX_ENDED: usize = 1024;
const WEIGHT_OF_ENDED: usize = 16 << 20;

/// The processes that clients started.
pub(crate) struct Processes {
    reaper: Reaper,
    journal: Journal,
    /// Each goes to the back when it starts, and again when it ends.
    all: Arc<Mutex<Vec<Arc<Process>>>>,
    /// Held from the search for a key until its process has started.
    claiming: tokio::sync::Mutex<()>,
}

impl Processes {
    pub(crate) fn start(journal: Journal) -> io::Result<Self> {
        Ok(Self { reaper: Reaper::start()?, journal, all: Arc::default(), claiming: Default::default() })
    }

    /// Whether a command with a key runs. Someone will come back for its result.
    pub(crate) fn is_awaited(&self) -> bool {
        self.running().iter().any(|process| process.key.is_some())
    }

    fn spawn(
        &self,
        request: Start,
        key: Option<Key>,
        caller: &Caller,
        env: &BTreeMap<String, String>,
        limit: Option<Duration>,
    ) -> Result<Arc<Process>> {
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
        let (process, outputs) = Process::new(request, key, launched);
        let process = Arc::new(process);
        lock(&self.all).push(process.clone());

        let (pid, config) = (process.pid(), &process.config);
        self.journal.note(&format!("process {pid} started: {} {}", config.cmd, config.args.join(" ")));

        let (all, journal, supervised) = (self.all.clone(), self.journal.clone(), process.clone());
        tokio::spawn(async move {
            let ending = supervised.supervise(outputs, exit, limit).await;
            journal.note(&format!("process {pid} ended: {}", ending.exit.status));
            // First, so that what a caller has been told is in the key's file.
            if let Some(key) = &supervised.key
                && let Err(error) = key.conclude(supervised.transcript.length(), &ending).await
            {
                journal.warn(&format!("the ending of process {pid} is in memory alone: {error}"));
            }
            supervised.transcript.end(ending);
            retire(&mut lock(&all), &supervised);
            supervised.close_input().await;
        });
        Ok(process)
    }

    fn running(&self) -> Vec<Arc<Process>> {
        lock(&self.all).iter().filter(|process| !process.has_ended()).cloned().collect()
    }

    /// Prefers a running process, and then the one that ended last.
    fn find(&self, selector: &Selector) -> Result<Arc<Process>> {
        let all = lock(&self.all);
        let matching = all.iter().rev().filter(|process| match selector {
            Selector::Pid(pid) => process.pid() == *pid,
            Selector::Tag(tag) => process.tag.as_ref() == Some(tag),
        });
        matching.min_by_key(|process| process.has_ended()).cloned().ok_or_else(|| not_found(selector))
    }

    fn find_running(&self, selector: &Selector) -> Result<Arc<Process>> {
        Some(self.find(selector)?).filter(|process| !process.has_ended()).ok_or_else(|| not_found(selector))
    }
}

/// Notes that `ended` has, and forgets those that ended longest ago.
fn retire(all: &mut Vec<Arc<Process>>, ended: &Arc<Process>) {
    all.retain(|process| !Arc::ptr_eq(process, ended));
    all.push(ended.clone());
    let (mut count, mut weight) = (0, 0);
    all.reverse();
    all.retain(|process| {
        if !process.has_ended() {
            return true;
        }
        (count, weight) = (count + 1, weight + process.weight());
        count == 1 || (count <= MAX_ENDED && weight <= WEIGHT_OF_ENDED) || process.transcript.is_being_read()
    });
    all.reverse();
}

fn not_found(selector: &Selector) -> Error {
    match selector {
        Selector::Pid(pid) => Error::new(Code::NotFound, format!("process with pid {pid} not found")),
        Selector::Tag(tag) => Error::new(Code::NotFound, format!("process with tag {tag:?} not found")),
    }
}
