//! Running a command once for each key.
//!
//! A key is a file on the disk, beside the root. So it goes wherever its command's effects go: through a pause with or
//! without memory, into forks and snapshots, and back with a rollback. Its first line is the command's fingerprint,
//! and its second the ending.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::Ending;
use aenv_guest_protocol::process::{Exit, Start};
use sha2::{Digest, Sha256};

use super::backlog::Backlog;
use super::output::Transcript;
use crate::account::Caller;
use crate::files::blocking;
use crate::rpc::{Error, Result};
use crate::server::Agent;
use crate::{Context, lock};

/// Disks hold this name and these files: they can never change.
const DIRECTORY: &str = "keys-1";
const MAX_KEY: usize = 255;

#[derive(Clone)]
pub(super) struct Key {
    file: PathBuf,
    fingerprint: String,
}

pub(super) struct Once {
    pub(super) key: String,
    pub(super) request: Start,
    pub(super) caller: Caller,
    pub(super) limit: Option<Duration>,
    /// Unless so, an unknown key is refused.
    pub(super) may_start: bool,
}

impl Once {
    /// Gives the process's number, which is 0 if only the disk remembers it, and its transcript.
    pub(super) async fn find_or_start(self, agent: Arc<Agent>) -> Result<(u32, Transcript)> {
        // In a task of its own: a caller that hangs up must not leave a key taken whose command never ran.
        tokio::spawn(async move { self.claim(&agent).await }).await.map_err(io::Error::other)?
    }

    async fn claim(self, agent: &Agent) -> Result<(u32, Transcript)> {
        let (key, processes) = (self.key(agent).await?, &agent.processes);
        let _only_one = processes.claiming.lock().await;
        let has_it = |own: &Option<Key>| own.as_ref().is_some_and(|own| own.file == key.file);
        let known = lock(&processes.all).iter().find(|process| has_it(&process.key)).cloned();
        if let Some(process) = known {
            process.key.iter().try_for_each(|own| key.expect(&own.fingerprint))?;
            return Ok((process.pid(), process.transcript.clone()));
        }
        let (taken, may_start) = (key.clone(), self.may_start);
        if let Some(transcript) = blocking(move || taken.recall_or_take(may_start)).await? {
            return Ok((0, transcript));
        }
        let (file, env) = (key.file.clone(), agent.identity().env);
        match processes.spawn(self.request, Some(key), &self.caller, &env, self.limit) {
            Ok(process) => Ok((process.pid(), process.transcript.clone())),
            Err(error) => blocking(move || Ok(fs::remove_file(file)?)).await.and(Err(error)),
        }
    }

    async fn key(&self, agent: &Agent) -> Result<Key> {
        if !(1..=MAX_KEY).contains(&self.key.len()) {
            return Err(Error::invalid(format!("a command's key is 1 to {MAX_KEY} bytes")));
        }
        let command = serde_json::to_vec(&(&self.request.process, self.caller.account.ids()));
        Ok(Key {
            file: agent.disk.path().await?.join(DIRECTORY).join(hex::encode(Sha256::digest(&self.key))),
            fingerprint: hex::encode(Sha256::digest(command.map_err(io::Error::other)?)),
        })
    }
}

impl Key {
    /// `length` is that of all its output.
    pub(super) async fn conclude(&self, length: u64, ending: &Ending) -> io::Result<()> {
        let (file, line) = (self.file.clone(), serde_json::to_vec(&(length, ending))?);
        tokio::task::spawn_blocking(move || File::options().append(true).open(file)?.write_all(&line)).await?
    }

    fn recall_or_take(&self, may_take: bool) -> Result<Option<Transcript>> {
        let record = match fs::read_to_string(&self.file) {
            Err(error) if error.kind() == ErrorKind::NotFound => String::new(),
            outcome => outcome?,
        };
        match record.split_once('\n') {
            Some((fingerprint, ending)) => self.expect(fingerprint).map(|()| Some(recalled(ending))),
            None if may_take => Ok(self.take().context("store the command's key").map(|()| None)?),
            None => Err(Error::new(
                Code::FailedPrecondition,
                "no command has this key, perhaps since a rollback: give no offset to start it",
            )),
        }
    }

    fn take(&self) -> io::Result<()> {
        self.file.parent().into_iter().try_for_each(fs::create_dir_all)?;
        let mut file = File::create(&self.file)?;
        // Before the command's own writes can reach the disk.
        let written = writeln!(file, "{}", self.fingerprint).and_then(|()| file.sync_all());
        written.inspect_err(|_| drop(fs::remove_file(&self.file)))
    }

    fn expect(&self, fingerprint: &str) -> Result<()> {
        let message =
            "this key has run another command in this sandbox, or in one that it comes from: use a new key";
        if self.fingerprint == fingerprint { Ok(()) } else { Err(Error::new(Code::AlreadyExists, message)) }
    }
}

/// With all of its output dropped.
fn recalled(ending: &str) -> Transcript {
    let (length, ending) = serde_json::from_str(ending).unwrap_or_else(|_| {
        let status = "unknown: the sandbox started again from its disk alone".to_owned();
        let exit = Exit { exit_code: -1, exited: false, error: Some(status.clone()), status };
        (0, Ending { exit, timed_out: false })
    });
    let transcript = Transcript::new(Backlog::new(length, 0));
    transcript.end(ending);
    transcript
}
