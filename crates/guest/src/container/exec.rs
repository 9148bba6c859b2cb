//! The processes that clients start in a running container. Docker's API creates each first, and starts it later.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::container::{Exec, ExecStatus};
use aenv_guest_protocol::process::Size;
use aenv_sync::lock;

use super::spawn::{Run, Watch};
use super::streams::Attached;
use super::top::inner_pid;
use crate::process::{Process, ResultLog};
use crate::rpc::{Error, Result};

/// How many that do not run are remembered.
const MAX_IDLE: usize = 1024;

/// Docker gives an exec this code for every reason that keeps it from starting.
const CANNOT_START: u8 = 126;

/// Oldest first.
#[derive(Default)]
pub(super) struct Execs(Mutex<VecDeque<Entry>>);

struct Entry {
    id: String,
    status: ExecStatus,
    /// Set while it runs.
    process: Option<Arc<Process>>,
}

impl Entry {
    /// Notes an exit, and lets go of the process's output.
    fn refresh(&mut self) -> &mut Self {
        if let Some(ending) = self.process.as_ref().and_then(|process| process.transcript.ending()) {
            self.process = None;
            self.status.is_running = false;
            self.status.exit_code = Some(ending.exit.shell_status());
        }
        self
    }
}

impl Execs {
    pub(super) fn add(&self, id: String, exec: Exec) {
        let mut entries = lock(&self.0);
        let idle = entries.iter_mut().map(Entry::refresh).filter(|entry| entry.process.is_none()).count();
        if let Some(oldest) =
            entries.iter().position(|entry| entry.process.is_none()).filter(|_| idle >= MAX_IDLE)
        {
            entries.remove(oldest);
        }
        let status = ExecStatus { exec, is_running: false, pid: 0, exit_code: None };
        entries.push_back(Entry { id, status, process: None });
    }

    /// As under Docker, a process that cannot start has the reason as its output.
    pub(super) fn start(
        &self,
        id: &str,
        run: &Run,
        results: &ResultLog,
    ) -> Result<std::result::Result<Attached, String>> {
        self.with(id, |Entry { status, process, .. }| {
            if status.is_running || status.exit_code.is_some() {
                return Err(Error::new(Code::FailedPrecondition, format!("has already run the exec {id}")));
            }
            Ok(match run.exec(&status.exec.program, Watch { time: None, result: Some((results, id)) }) {
                Ok((started, _)) => {
                    status.is_running = true;
                    status.pid = inner_pid(started.pid());
                    Ok(Attached::at(process.insert(started), 0)
                        .only(status.exec.has_stdout, status.exec.has_stderr))
                }
                Err(failure) => {
                    status.exit_code = Some(CANNOT_START);
                    results.fail(id, CANNOT_START, &failure.message, &run.secrets_of(&status.exec.program));
                    Err(format!("OCI runtime exec failed: exec failed: {}\r\n", failure.message))
                }
            })
        })
    }

    pub(super) fn status(&self, id: &str) -> Result<ExecStatus> {
        self.with(id, |entry| Ok(entry.status.clone()))
    }

    pub(super) fn resize(&self, id: &str, size: Size) -> Result<()> {
        self.with(id, |Entry { status, process, .. }| {
            status.exec.program.terminal.iter_mut().for_each(|terminal| *terminal = size);
            // This fails only if it has just ended, or has no terminal.
            process.iter().for_each(|process| drop(process.resize(size)));
            Ok(())
        })
    }

    fn with<T>(&self, id: &str, work: impl FnOnce(&mut Entry) -> Result<T>) -> Result<T> {
        let mut entries = lock(&self.0);
        let entry = entries.iter_mut().rfind(|entry| entry.id == id);
        work(
            entry
                .ok_or_else(|| Error::new(Code::NotFound, format!("No such exec instance: {id}")))?
                .refresh(),
        )
    }
}
