//! Counts each project's uploads, and shares the room between the projects. Nothing here does I/O.
//!
//! An upload is busy while it arrives or a running build has pinned it, and idle otherwise. There are two rules:
//!
//! - A project's busy uploads may take half of what other projects' busy uploads leave, so some room is always left.
//! - Room is made by evicting idle uploads, the oldest first, from the project that holds the most.

use std::collections::{BTreeSet, HashMap};
use std::time::SystemTime;

use aenv_types::{Id, Project};

/// Each file counts for this much more than its length, which bounds the number of files too.
pub(super) const FILE_COST: u64 = 256 << 10;

#[derive(Default)]
pub(super) struct Index {
    entries: HashMap<Id, Entry>,
    shares: HashMap<Project, Share>,
}

struct Entry {
    project: Project,
    bytes: u64,
    used_at: SystemTime,
    pins: usize,
}

/// What one project holds, in bytes.
#[derive(Default)]
struct Share {
    arriving: u64,
    arriving_files: u64,
    pinned: u64,
    idle: u64,
    idle_by_age: BTreeSet<(SystemTime, Id)>,
}

impl Index {
    pub(super) fn held(&self) -> u64 {
        self.shares.values().map(Share::held).sum()
    }

    pub(super) fn owner(&self, name: &Id) -> Option<&Project> {
        self.entries.get(name).map(|entry| &entry.project)
    }

    pub(super) fn may_be_busy(&self, project: &Project, more: u64, capacity: u64) -> bool {
        let own = self.shares.get(project).map_or(0, Share::busy);
        let others = self.shares.values().map(Share::busy).sum::<u64>() - own;
        own + more <= capacity.saturating_sub(others) / 2
    }

    pub(super) fn next_to_evict(&self) -> Option<Id> {
        let largest = self.shares.values().filter(|share| share.idle > 0).max_by_key(|share| share.held())?;
        largest.idle_by_age.first().map(|(_, name)| name.clone())
    }

    /// Adds or updates an upload, which keeps its pins.
    pub(super) fn record(&mut self, name: &Id, project: &Project, length: u64, used_at: SystemTime) {
        let pins = self.remove(name).map_or(0, |old| old.pins);
        self.insert(name, Entry { project: project.clone(), bytes: length + FILE_COST, used_at, pins });
    }

    pub(super) fn forget(&mut self, name: &Id) {
        self.remove(name);
    }

    /// Forgets an upload unless it is pinned, and returns its project.
    pub(super) fn evict(&mut self, name: &Id) -> Option<Project> {
        self.entries.get(name).filter(|entry| entry.pins == 0)?;
        self.remove(name).map(|entry| entry.project)
    }

    /// Returns `false` if the upload is missing, or its project may have no more busy uploads.
    pub(super) fn pin(&mut self, name: &Id, capacity: u64) -> bool {
        let fits = |entry: &Entry| entry.pins > 0 || self.may_be_busy(&entry.project, entry.bytes, capacity);
        let may_pin = self.entries.get(name).is_some_and(fits);
        if may_pin {
            self.change_pins(name, 1);
        }
        may_pin
    }

    pub(super) fn unpin(&mut self, name: &Id) {
        self.change_pins(name, -1);
    }

    pub(super) fn begin_arrival(&mut self, project: &Project) {
        self.share(project).arriving_files += 1;
    }

    /// Returns how many bytes the project's arriving files now have together.
    pub(super) fn grow_arrival(&mut self, project: &Project, bytes: u64) -> u64 {
        let share = self.share(project);
        share.arriving += bytes;
        share.arriving
    }

    pub(super) fn end_arrival(&mut self, project: &Project, length: u64) {
        let share = self.share(project);
        share.arriving -= length;
        share.arriving_files -= 1;
    }

    fn share(&mut self, project: &Project) -> &mut Share {
        self.shares.entry(project.clone()).or_default()
    }

    fn change_pins(&mut self, name: &Id, change: isize) {
        if let Some(entry) = self.remove(name) {
            // A file that was deleted by hand and uploaded again has lost its pins.
            self.insert(name, Entry { pins: entry.pins.saturating_add_signed(change), ..entry });
        }
    }

    fn insert(&mut self, name: &Id, entry: Entry) {
        let share = self.share(&entry.project);
        if entry.pins > 0 {
            share.pinned += entry.bytes;
        } else {
            share.idle += entry.bytes;
            share.idle_by_age.insert((entry.used_at, name.clone()));
        }
        self.entries.insert(name.clone(), entry);
    }

    fn remove(&mut self, name: &Id) -> Option<Entry> {
        let entry = self.entries.remove(name)?;
        let share = self.share(&entry.project);
        if entry.pins > 0 {
            share.pinned -= entry.bytes;
        } else {
            share.idle -= entry.bytes;
            share.idle_by_age.remove(&(entry.used_at, name.clone()));
        }
        Some(entry)
    }
}

impl Share {
    fn busy(&self) -> u64 {
        self.arriving + self.arriving_files * FILE_COST + self.pinned
    }

    fn held(&self) -> u64 {
        self.busy() + self.idle
    }
}
