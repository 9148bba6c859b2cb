//! What a successor must know to take over one VM's volumes. It is written before anyone is told what it says.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aenv_types::Id;
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};

use crate::lock;
use crate::wire::Attach;

/// Of the entry, and of the journals of the drafts that it names. The successor may be a later release.
const VERSION: u32 = 1;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    version: u32,
    pub(crate) request: Attach,
    pub(crate) disk: Progress,
    pub(crate) memory: Progress,
    /// Unless it is new.
    pub(crate) places: Option<Places>,
    /// The holder of the root that names its spilled layers, if it has any.
    #[serde(default)]
    pub(crate) spill_root: Option<Id>,
}

/// How far a writable volume has come.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub(crate) layers: Vec<Id>,
    pub(crate) draft: Id,
}

/// Inodes, or for ublk's drives the numbers of devices.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Places {
    pub(crate) is_ublk: bool,
    pub(crate) image: u64,
    pub(crate) disk: u64,
    pub(crate) memory: u64,
    pub(crate) changes: u64,
}

impl Entry {
    pub(crate) fn new(request: Attach) -> Self {
        let [disk, memory] = [&request.layers.disk, &request.layers.memory]
            .map(|layers| Progress { layers: layers.clone(), draft: Id::random() });
        Self { version: VERSION, request, disk, memory, places: None, spill_root: None }
    }

    /// Each owner's in `directory`.
    pub(crate) fn read_all(directory: &Path) -> io::Result<Vec<(Id, io::Result<Self>)>> {
        let read = |path: PathBuf| match serde_json::from_slice(&fs::read(path)?) {
            Ok(entry @ Self { version: VERSION, .. }) => Ok(entry),
            _ => Err(io::Error::other("its disk had lost a write, or its record is unreadable")),
        };
        let owned = |file: fs::DirEntry| {
            Some((file.file_name().into_string().ok()?.try_into().ok()?, read(file.path())))
        };
        Ok(fs::read_dir(directory)?.flatten().filter_map(owned).collect())
    }
}

pub(crate) struct Ledger {
    path: PathBuf,
    /// With none, it is closed.
    entry: Mutex<Option<Entry>>,
}

impl Ledger {
    /// Writes nothing yet.
    pub(crate) fn new(path: PathBuf, entry: Entry) -> Self {
        Self { path, entry: Mutex::new(Some(entry)) }
    }

    /// A failure changes nothing.
    pub(crate) fn amend(&self, change: impl FnOnce(&mut Entry)) -> io::Result<()> {
        let mut current = lock(&self.entry);
        let mut entry =
            current.clone().ok_or_else(|| io::Error::other("the sandbox has lost its volumes"))?;
        change(&mut entry);
        let new = self.path.with_extension("new");
        // A rename over the old one would make ext4 write the new one out.
        let written = fs::write(&new, serde_json::to_vec(&entry)?).and_then(|()| {
            rustix::fs::renameat_with(CWD, &new, CWD, &self.path, RenameFlags::EXCHANGE)
                .or_else(|_| fs::rename(&new, &self.path))
        });
        let _ = fs::remove_file(new);
        written.map(|()| *current = Some(entry))
    }

    /// So that no successor serves these volumes. It works on a full disk.
    pub(crate) fn void(&self) {
        if lock(&self.entry).take().is_some() {
            let _ = fs::File::create(&self.path);
        }
    }

    pub(crate) fn close(&self) {
        *lock(&self.entry) = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEDGER_V1: &str = r#"{"version":1,"request":{"image":[{"layer":"a","offset":0,"foreign":null}],"layers":{"disk":["b"],"memory":["c"]},"disk_size":4096,"memory_size":4096,"keep_memory":false},"disk":{"layers":["b","d"],"draft":"e"},"memory":{"layers":["c"],"draft":"f"},"places":{"is_ublk":false,"image":2,"disk":3,"memory":4,"changes":5}}"#;

    #[test]
    fn a_ledger_of_the_first_release_opens() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("owner"), LEDGER_V1).unwrap();
        let entry = Entry::read_all(directory.path()).unwrap().remove(0).1.unwrap();
        assert_eq!((entry.disk.layers.len(), entry.spill_root), (2, None));
    }
}
