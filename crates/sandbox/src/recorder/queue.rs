//! The entries that the catalog does not have yet. Each is also a line in a file, so that it outlasts a crash of this
//! process, at the price of one system call.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use aenv_catalog::{EntryKey, RecordEntry};
use aenv_types::{SandboxId, random_hex};

/// While the catalog fails, entries beyond this are dropped.
const MAX_BYTES: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Queue {
    entries: BTreeMap<EntryKey, RecordEntry>,
    bytes: usize,
    /// It is locked for as long as this process lives. On a full disk there may be none.
    file: Option<File>,
}

impl Queue {
    /// Takes over the entries of the processes that have died.
    pub(super) fn open(directory: &Path) -> Self {
        let create = || {
            fs::create_dir_all(directory)?;
            let file = File::options().append(true).create_new(true).open(directory.join(random_hex(8)))?;
            file.lock().map(|()| file)
        };
        let warn = |error: &io::Error| {
            tracing::warn!("a crash would lose the last second of sandboxes' records: {error}")
        };
        let mut queue = Self { file: create().inspect_err(warn).ok(), ..Self::default() };
        for path in fs::read_dir(directory).into_iter().flatten().flatten().map(|file| file.path()) {
            if File::open(&path).is_ok_and(|file| file.try_lock().is_ok()) {
                // A full disk may have cut a line short.
                let lines = fs::read(&path).unwrap_or_default();
                let entries = lines.split(|byte| *byte == b'\n').flat_map(serde_json::from_slice);
                entries.for_each(|(key, entry)| queue.insert(key, entry));
                let _ = fs::remove_file(path);
            }
        }
        queue
    }

    pub(super) fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub(super) fn has_entries_of(&self, sandbox: &SandboxId) -> bool {
        self.entries.keys().any(|key| key.sandbox == *sandbox)
    }

    pub(super) fn entries(&self) -> Vec<(EntryKey, RecordEntry)> {
        self.entries.clone().into_iter().collect()
    }

    pub(super) fn insert(&mut self, key: EntryKey, entry: RecordEntry) {
        if self.bytes < MAX_BYTES && self.entries.get(&key).is_none_or(|queued| !queued.is_final) {
            self.append(&key, &entry);
            self.bytes += entry.json.len();
            self.bytes -= self.entries.insert(key, entry).map_or(0, |old| old.json.len());
        }
    }

    /// An entry that has replaced one of these since stays.
    pub(super) fn remove(&mut self, written: &[(EntryKey, RecordEntry)]) {
        for (key, entry) in written {
            if self.entries.get(key).is_some_and(|queued| queued.json == entry.json) {
                self.entries.remove(key);
                self.bytes -= entry.json.len();
            }
        }
    }

    /// Leaves in the file only the entries that are still queued.
    pub(super) fn shorten_file(&self) {
        if self.file.as_ref().is_some_and(|file| file.set_len(0).is_ok()) {
            self.entries.iter().for_each(|(key, entry)| self.append(key, entry));
        }
    }

    fn append(&self, key: &EntryKey, entry: &RecordEntry) {
        if let (Some(mut file), Ok(line)) = (self.file.as_ref(), serde_json::to_string(&(key, entry))) {
            let _ = file.write_all((line + "\n").as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_catalog::EntryKind;

    use super::*;

    #[test]
    fn only_a_dead_process_leaves_its_unwritten_entries_to_the_next() {
        let directory = tempfile::tempdir().unwrap();
        let sandbox = SandboxId::random();
        let entry = |id: &str, is_final, json: &str| {
            let key = EntryKey { sandbox: sandbox.clone(), kind: EntryKind::Result, id: id.into() };
            (
                key,
                RecordEntry {
                    project: Default::default(),
                    at: Default::default(),
                    is_final,
                    json: json.into(),
                },
            )
        };
        let mut first = Queue::open(directory.path());
        let written = [entry("a", true, "1"), entry("b", false, "2")];
        for (key, entry) in written.iter().cloned().chain([entry("b", true, "3"), entry("b", true, "4")]) {
            first.insert(key, entry);
        }
        first.remove(&written);
        first.shorten_file();

        assert!(Queue::open(directory.path()).is_empty());
        drop(first);
        let next = Queue::open(directory.path());
        assert_eq!(Vec::from_iter(next.entries().into_iter().map(|(_, entry)| entry.json)), ["3"]);
        assert_eq!(fs::read_dir(directory.path()).unwrap().count(), 1);
    }
}
