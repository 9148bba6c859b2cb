//! Recovery records: what the next daemon needs to take over one VM's devices. A change is recorded before it is used.

use std::collections::HashSet;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aenv_types::{Id, LayerId, VmId};
use rustix::fs::{CWD, RenameFlags};
use serde::{Deserialize, Serialize};

use crate::lock;
use crate::wire::Attach;

/// The name of the records' directory, in which each VM's file is named by its ID.
pub(crate) const DIRECTORY: &str = "ledgers";
/// The version of the record and of its writable layers' journals. The next daemon may be of a later release.
const VERSION: u32 = 1;

/// What a previous daemon left: each VM's record, or the reason why it is unusable.
pub(crate) type Inherited = Vec<(VmId, io::Result<RecoveryRecord>)>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RecoveryRecord {
    version: u32,
    /// Its layers of memory are those of the memory file, which an overlay may have made fewer than were asked for.
    pub(crate) request: Attach,
    pub(crate) disk: StackRecord,
    pub(crate) memory: StackRecord,
    /// `None` until the devices have been exported.
    pub(crate) places: Option<Places>,
    /// The holder of the GC root that protects the VM's spilled layers, if it has any.
    pub(crate) spill_root: Option<Id>,
}

/// The sealed layers of a disk or a memory, and the writable layer on top of them.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct StackRecord {
    pub(crate) layers: Vec<LayerId>,
    #[serde(rename = "draft")]
    pub(crate) writable: Id,
}

/// The name of a writable layer's file. Its journal has the same stem.
pub(crate) fn writable_file_name(id: &Id) -> String {
    format!("draft-{id}")
}

/// Where the devices are exported: FUSE inode numbers, or device numbers for ublk's drives.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Places {
    pub(crate) is_ublk: bool,
    pub(crate) image: u64,
    pub(crate) disk: u64,
    pub(crate) memory: u64,
    pub(crate) changes: u64,
}

impl RecoveryRecord {
    pub(crate) fn new(request: Attach) -> Self {
        let [disk, memory] = [&request.layers.disk, &request.layers.memory]
            .map(|layers| StackRecord { layers: layers.clone(), writable: Id::random() });
        Self { version: VERSION, request, disk, memory, places: None, spill_root: None }
    }

    /// Reads every VM's record in `directory`.
    pub(crate) fn read_all(directory: &Path) -> io::Result<Inherited> {
        let read = |path: PathBuf| match serde_json::from_slice(&fs::read(path)?) {
            Ok(record @ Self { version: VERSION, .. }) => Ok(record),
            _ => Err(io::Error::other("its disk had lost a write, or its record is unreadable")),
        };
        let owned = |file: fs::DirEntry| {
            Some((file.file_name().into_string().ok()?.try_into().ok()?, read(file.path())))
        };
        Ok(fs::read_dir(directory)?.flatten().filter_map(owned).collect())
    }
}

/// Deletes the files in `directories` that are neither an `inherited` record nor a writable layer that one names.
pub(crate) fn remove_unclaimed(directories: &[&Path], inherited: &Inherited) -> io::Result<()> {
    let stacks = inherited.iter().flat_map(|(_, record)| record).flat_map(|it| [&it.disk, &it.memory]);
    let owners = inherited.iter().map(|(owner, _)| owner.to_string());
    let claimed: HashSet<_> = stacks.map(|stack| writable_file_name(&stack.writable)).chain(owners).collect();
    for directory in directories {
        for path in fs::read_dir(directory)?.flatten().map(|file| file.path()) {
            if !claimed.contains(&*path.file_stem().unwrap_or_default().to_string_lossy()) {
                fs::remove_file(path)?;
            }
        }
    }
    Ok(())
}

pub(crate) struct RecordFile {
    path: PathBuf,
    /// `None` once the file is closed or invalidated.
    record: Mutex<Option<RecoveryRecord>>,
}

impl RecordFile {
    /// The file is not written until the first [`Self::update`].
    pub(crate) fn new(path: PathBuf, record: RecoveryRecord) -> Self {
        Self { path, record: Mutex::new(Some(record)) }
    }

    /// Changes the record and replaces the file atomically. A failure changes neither.
    pub(crate) fn update(&self, change: impl FnOnce(&mut RecoveryRecord)) -> io::Result<()> {
        let mut current = lock(&self.record);
        let mut record =
            current.clone().ok_or_else(|| io::Error::other("the sandbox has lost its devices"))?;
        change(&mut record);
        let new = self.path.with_extension("new");
        // The files are exchanged, because a plain rename over the old one would make ext4 flush the new one.
        let written = fs::write(&new, serde_json::to_vec(&record)?).and_then(|()| {
            rustix::fs::renameat_with(CWD, &new, CWD, &self.path, RenameFlags::EXCHANGE)
                .or_else(|_| fs::rename(&new, &self.path))
        });
        let _ = fs::remove_file(new);
        written.map(|()| *current = Some(record))
    }

    /// Empties the file, so that no later daemon serves these devices. This works on a full disk.
    pub(crate) fn invalidate(&self) {
        if lock(&self.record).take().is_some() {
            let _ = fs::File::create(&self.path);
        }
    }

    pub(crate) fn close(&self) {
        *lock(&self.record) = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const RECORD_V1: &str = r#"{"version":1,"request":{"image":[{"layer":"a","offset":0,"foreign":null}],"layers":{"disk":["b"],"memory":["c"]},"disk_size":4096,"memory_size":4096,"keep_memory":false},"disk":{"layers":["b","d"],"draft":"e"},"memory":{"layers":["c"],"draft":"f"},"places":{"is_ublk":false,"image":2,"disk":3,"memory":4,"changes":5}}"#;

    #[test]
    fn a_record_of_the_first_release_opens() {
        let directory = tempfile::tempdir().unwrap();
        fs::write(directory.path().join("owner"), RECORD_V1).unwrap();
        let record = RecoveryRecord::read_all(directory.path()).unwrap().remove(0).1.unwrap();
        assert_eq!((record.disk.layers.len(), record.spill_root), (2, None));
    }
}
