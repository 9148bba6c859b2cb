//! The table of the processes that clients have started.

use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::Limits;
use aenv_guest_protocol::process::{self, Selector, Start};
use aenv_sync::{blocking, lock};
use rustix::process::{Pid, Signal};

use super::keys::Key;
use super::launch;
use super::limits::Enforcer;
use super::output::Transcript;
use super::reaper::Reaper;
use super::running::Process;
use crate::agent::Agent;
use crate::caller::Caller;
use crate::rpc::{Error, Result};

/// The latest processes to end are kept for clients that connect late, within both of these limits.
const MAX_ENDED: usize = 1024;
const MAX_ENDED_BYTES: usize = 16 << 20;

/// A request to run a command.
pub(super) struct Job {
    pub(super) request: Start,
    pub(super) caller: Caller,
    /// The command is killed after this time.
    pub(super) time: Option<Duration>,
    pub(super) limits: Limits,
    /// The ID under which the host records it.
    pub(super) id: Option<String>,
}

pub(super) struct Started {
    /// It is 0 if only the disk remembers the command.
    pub(super) pid: u32,
    /// With a key, this may be the ID of an earlier request.
    pub(super) id: Option<String>,
    pub(super) transcript: Transcript,
}

impl From<&Process> for Started {
    fn from(process: &Process) -> Self {
        Self { pid: process.shown_pid, id: process.id.clone(), transcript: process.transcript.clone() }
    }
}

pub(crate) struct Processes {
    pub(super) agent: Agent,
    reaper: Reaper,
    /// A process moves to the back when it starts, and again when it ends.
    all: Arc<Mutex<Vec<Arc<Process>>>>,
    /// Held from the search for a key until its process has started.
    claiming: tokio::sync::Mutex<()>,
}

impl Processes {
    pub(crate) fn new(agent: Agent, reaper: Reaper) -> Self {
        Self { agent, reaper, all: Arc::default(), claiming: Default::default() }
    }

    /// Whether a command with a key is running, in which case a client will come back for its result.
    pub(crate) fn has_keyed_command(&self) -> bool {
        self.running().iter().any(|process| process.key.is_some())
    }

    /// Starts a command, or finds the one that has this key. Without `may_start`, an unknown key is an error.
    pub(super) async fn run_once(self: Arc<Self>, key: String, job: Job, may_start: bool) -> Result<Started> {
        // This runs in its own task, so that a caller who hangs up cannot leave a key taken by a command that never ran.
        tokio::spawn(async move { self.claim(&key, job, may_start).await }).await.map_err(io::Error::other)?
    }

    async fn claim(&self, key: &str, job: Job, may_start: bool) -> Result<Started> {
        let key = Key::new(&self.agent.disk.path().await?, key, &job.request.process, &job.caller.account)?;
        let _claiming = self.claiming.lock().await;
        for process in lock(&self.all).iter() {
            if process.key.as_ref().map_or(Ok(false), |other| key.matches(other))? {
                return Ok(Started::from(&**process));
            }
        }
        let stored = key.clone();
        if let Some(transcript) = blocking(move || stored.recall_or_take(may_start)).await? {
            return Ok(Started { pid: 0, id: None, transcript });
        }
        match self.spawn(job, Some(key.clone())) {
            Err(error) => key.release().await.and(Err(error)),
            started => started,
        }
    }

    /// Returns whether the key's command was running.
    pub(super) async fn kill(&self, key: &str) -> Result<bool> {
        let key = Key::without_command(&self.agent.disk.path().await?, key)?;
        let claiming = self.claiming.lock().await;
        let has_key = |process: &Arc<Process>| process.key.as_ref().is_some_and(|own| own.is(&key));
        let Some(process) = self.running().into_iter().find(has_key) else {
            return Ok(key.use_up().await.map(|()| false)?);
        };
        drop(claiming);
        process.signal(process::Signal::Kill);
        process.transcript.until_end().await;
        Ok(true)
    }

    pub(super) fn spawn(&self, job: Job, key: Option<Key>) -> Result<Started> {
        let Job { request, caller, time, limits, id } = job;
        let container = caller.service.as_ref().and_then(|service| service.spec());
        let enforcer = Enforcer::new(time, limits, container.as_deref())?;
        let (pid, streams, variables) = launch::launch(
            &request,
            &caller,
            &self.agent.identity.borrow().env,
            &self.agent.setup,
            &enforcer,
        )?;
        let exit = self.reaper.expect(pid);
        let ends_all = request.ends_all;
        let exit = async move {
            let exit = exit.await.unwrap_or_default();
            if ends_all {
                // This is `kill(-1)`, which signals every other process. It fails if there is none.
                let _ = rustix::process::kill_process_group(Pid::INIT, Signal::KILL);
            }
            exit
        };
        let (mut process, outputs) = Process::new(request, key, pid, streams, enforcer);
        if let Some(id) = &id {
            self.agent.results.begin(id, &process.transcript, variables);
        }
        process.id = id;
        if let Some(service) = &caller.service {
            process.shown_pid = self.agent.containers.shown_pid(service, process.pid());
        }
        let process = Arc::new(process);
        lock(&self.all).push(process.clone());

        let pid = process.shown_pid;
        let config = &process.config;
        self.agent.journal.info(&format!("process {pid} started: {} {}", config.cmd, config.args.join(" ")));

        let all = self.all.clone();
        let Agent { journal, results, .. } = self.agent.clone();
        let supervised = process.clone();
        tokio::spawn(async move {
            let ending = supervised.supervise(outputs, exit).await;
            journal.info(&format!("process {pid} ended: {}", ending.exit.status));
            // Write the key's file first, so that no client sees a result that the disk does not have.
            if let Some(key) = &supervised.key
                && let Err(error) = key.record_exit(supervised.transcript.length(), &ending).await
            {
                journal.warn(&format!("the ending of process {pid} is in memory alone: {error}"));
            }
            supervised.id.iter().for_each(|id| results.end(id, &ending));
            supervised.transcript.end(ending);
            retire(&mut lock(&all), &supervised);
            supervised.close_input().await;
        });
        Ok(Started::from(&*process))
    }

    pub(super) fn running(&self) -> Vec<Arc<Process>> {
        lock(&self.all).iter().filter(|process| !process.has_ended()).cloned().collect()
    }

    /// Prefers a running process, and then the one that ended last.
    pub(super) fn find(&self, selector: &Selector) -> Result<Arc<Process>> {
        let all = lock(&self.all);
        let matching = all.iter().rev().filter(|process| match selector {
            Selector::Pid(pid) => process.shown_pid == *pid,
            Selector::Tag(tag) => process.tag.as_ref() == Some(tag),
        });
        matching.min_by_key(|process| process.has_ended()).cloned().ok_or_else(|| not_found(selector))
    }

    pub(super) fn find_running(&self, selector: &Selector) -> Result<Arc<Process>> {
        Some(self.find(selector)?).filter(|process| !process.has_ended()).ok_or_else(|| not_found(selector))
    }
}

/// Moves `ended` to the back, and drops the processes that ended longest ago if the limits are exceeded.
fn retire(all: &mut Vec<Arc<Process>>, ended: &Arc<Process>) {
    all.retain(|process| !Arc::ptr_eq(process, ended));
    all.push(ended.clone());
    let (mut count, mut bytes) = (0, 0);
    all.reverse();
    all.retain(|process| {
        if !process.has_ended() {
            return true;
        }
        count += 1;
        bytes += process.memory_size();
        count == 1 || (count <= MAX_ENDED && bytes <= MAX_ENDED_BYTES) || process.transcript.is_being_read()
    });
    all.reverse();
}

fn not_found(selector: &Selector) -> Error {
    match selector {
        Selector::Pid(pid) => Error::new(Code::NotFound, format!("process with pid {pid} not found")),
        Selector::Tag(tag) => Error::new(Code::NotFound, format!("process with tag {tag:?} not found")),
    }
}
