//! What a task knows and the catalog has refused so far. It is noted on disk, so that the next server knows it too.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::PathBuf;

use aenv_types::{Reason, Sandbox, SandboxId};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Note {
    /// The sandbox has ended. This is a symbolic link to the reason, which needs no block and so fits on a full disk.
    Ended(Reason),
    /// The task's own record, after a write that failed and may have taken effect all the same. Without it, the next
    /// server could believe a pause that the guest has run past, or a resume whose VM was stopped again.
    Record(Box<Sandbox>),
}

/// A directory with at most one note for each sandbox.
pub(crate) struct Unrecorded(PathBuf);

impl Unrecorded {
    pub(crate) fn open(directory: PathBuf) -> Self {
        // The server must start on a full disk too. A failure shows when a note cannot be written.
        let _ = fs::create_dir_all(&directory);
        Self(directory)
    }

    pub(crate) fn get(&self, id: &SandboxId) -> Option<Note> {
        let path = self.0.join(id.as_str());
        match fs::read_link(&path) {
            Ok(target) => Reason::ALL.into_iter().find(|it| target.as_os_str() == it.name()).map(Note::Ended),
            Err(_) => serde_json::from_slice(&fs::read(path).ok()?).ok().map(Note::Record),
        }
    }

    /// Replaces the sandbox's note, or with `None` removes it.
    pub(crate) fn set(&self, id: &SandboxId, note: Option<Note>) -> io::Result<()> {
        let path = self.0.join(id.as_str());
        let partial = path.with_extension("partial");
        let _ = fs::remove_file(&partial);
        match &note {
            None if path.symlink_metadata().is_err() => return Ok(()),
            None => fs::remove_file(&path)?,
            Some(Note::Ended(reason)) => symlink(reason.name(), &partial)?,
            // A record has the sandbox's tokens.
            Some(Note::Record(sandbox)) => {
                let mut file = File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
                io::Write::write_all(&mut file, &serde_json::to_vec(sandbox)?)?;
            }
        }
        if note.is_some() {
            fs::rename(partial, path)?;
        }
        File::open(&self.0)?.sync_all()
    }

    pub(crate) fn sandboxes(&self) -> HashSet<SandboxId> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.flat_map(|entry| entry.path().file_stem()?.display().to_string().try_into().ok()).collect()
    }
}
