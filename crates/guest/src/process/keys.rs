//! The idempotency keys that make a command run only once.
//!
//! A key is a file on the disk, outside the root. So it goes wherever its command's effects go: through a pause with or
//! without memory, into forks and snapshots, and back with a rollback. The file's first line is the command's
//! fingerprint, and its second says how the command ended.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use aenv_guest_protocol::connect::Code;
use aenv_guest_protocol::keyed::Ending;
use aenv_guest_protocol::process::{Config, Exit};
use aenv_sync::blocking;
use sha2::{Digest, Sha256};

use super::backlog::Backlog;
use super::output::Transcript;
use crate::account::Account;
use crate::error::Context;
use crate::rpc::{Error, Result};

/// Stored disks hold this directory, so its name and its files' format must not change.
const DIRECTORY: &str = "keys-1";
const MAX_KEY: usize = 255;
/// Stands for the fingerprint of a key that was killed before any command had it.
const UNUSED: &str = "unused";

#[derive(Clone)]
pub(crate) struct Key {
    file: PathBuf,
    fingerprint: String,
}

impl Key {
    /// `disk` is the root of the disk. The command and the account that runs it make up the fingerprint.
    pub(super) fn new(disk: &Path, key: &str, command: &Config, account: &Account) -> Result<Self> {
        let command = serde_json::to_vec(&(command, account.ids())).map_err(io::Error::other)?;
        Ok(Self { fingerprint: hex::encode(Sha256::digest(command)), ..Self::without_command(disk, key)? })
    }

    pub(super) fn without_command(disk: &Path, key: &str) -> Result<Self> {
        if !(1..=MAX_KEY).contains(&key.len()) {
            return Err(Error::invalid(format!("a command's key is 1 to {MAX_KEY} bytes")));
        }
        Ok(Self {
            file: disk.join(DIRECTORY).join(hex::encode(Sha256::digest(key))),
            fingerprint: UNUSED.into(),
        })
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        self.file == other.file
    }

    /// Makes any command that comes with this key count as killed, unless one has had the key.
    pub(super) async fn use_up(self) -> io::Result<()> {
        let key = self.clone();
        if blocking(move || if key.file.exists() { Ok(false) } else { key.take().map(|()| true) }).await? {
            self.record_exit(0, &Exit::by_signal(libc::SIGKILL).into()).await?;
        }
        Ok(())
    }

    /// Whether both are the same key. Fails if they are, but were given with different commands.
    pub(super) fn matches(&self, other: &Self) -> Result<bool> {
        if self.is(other) { self.expect(&other.fingerprint).map(|()| true) } else { Ok(false) }
    }

    /// Frees the key of a command that could not be started.
    pub(super) async fn release(self) -> Result<()> {
        blocking(move || Ok(fs::remove_file(self.file)?)).await
    }

    /// `length` is the total size of the command's output.
    pub(super) async fn record_exit(&self, length: u64, ending: &Ending) -> io::Result<()> {
        let file = self.file.clone();
        let line = serde_json::to_vec(&(length, ending))?;
        blocking(move || File::options().append(true).open(file)?.write_all(&line)).await
    }

    /// Returns what the disk knows of the command that had this key. If none had, this takes the key.
    pub(super) fn recall_or_take(&self, may_take: bool) -> Result<Option<Transcript>> {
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
        // The key must be on the disk before any of the command's own writes can be.
        let written = writeln!(file, "{}", self.fingerprint).and_then(|()| file.sync_all());
        written.inspect_err(|_| drop(fs::remove_file(&self.file)))
    }

    fn expect(&self, fingerprint: &str) -> Result<()> {
        let message =
            "this key has run another command in this sandbox, or in one that it comes from: use a new key";
        if [&self.fingerprint, UNUSED].contains(&fingerprint) {
            Ok(())
        } else {
            Err(Error::new(Code::AlreadyExists, message))
        }
    }
}

/// The transcript of a command that only the disk remembers. All of its output counts as dropped.
fn recalled(ending: &str) -> Transcript {
    let (length, ending) = serde_json::from_str(ending).unwrap_or_else(|_| {
        let status = "unknown: the sandbox started again from its disk alone".to_owned();
        let exit = Exit { exit_code: -1, exited: false, error: Some(status.clone()), status };
        (0, Ending::from(exit))
    });
    let transcript = Transcript::new(Backlog::new(length, 0), length);
    transcript.end(ending);
    transcript
}
