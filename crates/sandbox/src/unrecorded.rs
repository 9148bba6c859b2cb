//! The terminations that the catalog has refused so far. They are noted on disk, so that the next server records them
//! with their real reason, and a killed sandbox neither counts as lost nor comes back.
//!
//! Each is a symbolic link from the sandbox's ID to its reason. A short link needs no block, so it fits on a full disk.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use aenv_types::{Reason, SandboxId};

pub(crate) struct Unrecorded(PathBuf);

impl Unrecorded {
    pub(crate) fn open(directory: PathBuf) -> Self {
        // The server must start on a full disk too. A failure shows when a note cannot be written.
        let _ = fs::create_dir_all(&directory);
        Self(directory)
    }

    pub(crate) fn get(&self, id: &SandboxId) -> Option<Reason> {
        let target = fs::read_link(self.0.join(id.as_str())).ok()?;
        Reason::ALL.into_iter().find(|reason| target.as_os_str() == reason.name())
    }

    /// Notes the reason, or with `None` forgets it.
    pub(crate) fn set(&self, id: &SandboxId, reason: Option<Reason>) -> io::Result<()> {
        let path = self.0.join(id.as_str());
        match reason {
            _ if self.get(id) == reason => Ok(()),
            Some(reason) => {
                std::os::unix::fs::symlink(reason.name(), path).and_then(|()| File::open(&self.0)?.sync_all())
            }
            None => fs::remove_file(path),
        }
    }

    pub(crate) fn sandboxes(&self) -> Vec<SandboxId> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.flat_map(|entry| entry.file_name().display().to_string().try_into()).collect()
    }
}
