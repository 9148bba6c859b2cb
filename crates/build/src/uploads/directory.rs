//! The directory of uploads, which takes at most a quarter of its disk and is shared fairly between projects.
//!
//! An upload is busy while it arrives or a running build has pinned it, and idle otherwise. Two rules share the room:
//!
//! - A project's busy uploads may take half of what other projects' busy uploads leave, so some room is always left.
//! - Room is made by evicting idle uploads, the oldest first, from the project that holds the most.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use aenv_store::DiskSpace;
use aenv_template::disk_reserve;
use aenv_types::{Id, Project};
use tempfile::NamedTempFile;

use crate::cache::LIFETIME;
use crate::{Error, Result, lock};

/// Counted for each file besides its length, which bounds the number of files too.
const FILE_COST: u64 = 256 << 10;
/// During a reload two servers write to the directory, and each learns of the other's files by scanning it.
const SCAN_INTERVAL: Duration = Duration::from_secs(60);
/// An unfinished file that has not grown for this long was left by a server that died.
const UNFINISHED_TIMEOUT: Duration = Duration::from_secs(600);

pub(super) struct Directory {
    path: PathBuf,
    measure: fn(&Path) -> DiskSpace,
    index: Mutex<Index>,
    scanned_at: Mutex<Instant>,
}

#[derive(Default)]
struct Index {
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

/// The room of a file that is being written. Dropping it gives the room back.
pub(super) struct Claim {
    directory: Arc<Directory>,
    project: Project,
    length: u64,
}

/// Keeps an upload from being evicted.
pub(super) struct Pin {
    directory: Arc<Directory>,
    name: Id,
}

impl Directory {
    pub(super) fn open(path: &Path) -> io::Result<Arc<Self>> {
        Self::open_with(path, DiskSpace::of)
    }

    fn open_with(path: &Path, measure: fn(&Path) -> DiskSpace) -> io::Result<Arc<Self>> {
        fs::create_dir_all(path)?;
        let directory =
            Self { path: path.into(), measure, index: Mutex::default(), scanned_at: Instant::now().into() };
        directory.scan().map(|()| Arc::new(directory))
    }

    pub(super) fn is_scan_due(&self) -> bool {
        let mut scanned_at = lock(&self.scanned_at);
        let is_due = scanned_at.elapsed() > SCAN_INTERVAL;
        if is_due {
            *scanned_at = Instant::now();
        }
        is_due
    }

    /// Deletes what has expired, and adds to the index what it lacks. This blocks.
    pub(super) fn scan(&self) -> io::Result<()> {
        for file in fs::read_dir(&self.path)? {
            let file = file?;
            // It may have been deleted since it was listed.
            let Ok(metadata) = file.metadata() else { continue };
            let used_at = metadata.modified()?;
            let age = used_at.elapsed().unwrap_or_default();
            let Some((name, owner)) = parse(&file.file_name().to_string_lossy()) else {
                if age > UNFINISHED_TIMEOUT {
                    let _ = fs::remove_file(file.path());
                }
                continue;
            };
            // Earlier versions did not record whose a file is.
            let project = owner.clone().unwrap_or_default();
            if owner.is_none() && fs::rename(file.path(), self.file(&name, &project)).is_err() {
                continue;
            }
            if !lock(&self.index).entries.contains_key(&name) {
                lock(&self.index).record(&name, &project, metadata.len(), used_at);
            }
            if age > LIFETIME {
                self.evict(&name);
            }
        }
        Ok(())
    }

    /// Opens an upload, and notes that it was used. Naming its project finds one that has not been scanned yet.
    pub(super) fn read(&self, name: &Id, project: Option<&Project>) -> io::Result<Option<File>> {
        let mut index = lock(&self.index);
        let indexed = index.entries.get(name).map(|entry| &entry.project);
        let Some(project) = indexed.or(project).cloned() else { return Ok(None) };
        let file = match File::open(self.file(name, &project)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                index.remove(name);
                return Ok(None);
            }
            file => file?,
        };
        let now = SystemTime::now();
        file.set_modified(now)?;
        index.record(name, &project, file.metadata()?.len(), now);
        Ok(Some(file))
    }

    /// Gives nothing if the upload is missing, or its project has as many busy ones as it may.
    pub(super) fn pin(self: &Arc<Self>, name: &Id) -> io::Result<Option<Pin>> {
        let disk = (self.measure)(&self.path);
        let mut index = lock(&self.index);
        let capacity = index.capacity(disk);
        let fits = |entry: &Entry| entry.pins > 0 || index.may_be_busy(&entry.project, entry.bytes, capacity);
        if !index.entries.get(name).is_some_and(fits) {
            return Ok(None);
        }
        index.change(name, |entry| entry.pins += 1);
        Ok(Some(Pin { directory: self.clone(), name: name.clone() }))
    }

    /// Unless it is pinned.
    pub(super) fn evict(&self, name: &Id) {
        let _closed_after_the_lock = self.unlink(&mut lock(&self.index), name);
    }

    /// Refuses a length that would be too great even if no other upload were here.
    pub(super) fn check_length(&self, length: u64) -> Result<()> {
        let disk = (self.measure)(&self.path);
        check_length(length, lock(&self.index).capacity(disk))
    }

    pub(super) async fn create(self: &Arc<Self>, project: &Project) -> Result<(NamedTempFile, Claim)> {
        lock(&self.index).share(project).arriving_files += 1;
        let mut claim = Claim { directory: self.clone(), project: project.clone(), length: 0 };
        claim.grow(0).await?;
        Ok((NamedTempFile::new_in(&self.path)?, claim))
    }

    /// Freeing a large file's blocks is slow, and happens only when the file that this returns is closed.
    fn unlink(&self, index: &mut Index, name: &Id) -> Option<File> {
        index.entries.get(name).filter(|entry| entry.pins == 0)?;
        let path = self.file(name, &index.remove(name)?.project);
        let file = File::open(&path).ok();
        let _ = fs::remove_file(path);
        file
    }

    fn file(&self, name: &Id, project: &Project) -> PathBuf {
        self.path.join(format!("{name}.{project}"))
    }
}

fn parse(file_name: &str) -> Option<(Id, Option<Project>)> {
    let (name, project) = match file_name.split_once('.') {
        Some((name, project)) => (name, Some(project.to_owned().try_into().ok()?)),
        None => (file_name, None),
    };
    Some((name.to_owned().try_into().ok()?, project))
}

fn check_length(length: u64, capacity: u64) -> Result<()> {
    let most = (capacity / 2).saturating_sub(FILE_COST);
    if length > most || most == 0 { Err(Error::NoSpace { mib: most >> 20 }) } else { Ok(()) }
}

impl Claim {
    /// Makes room for `bytes` more. Returns how many bytes the project's unfinished files then have together.
    pub(super) async fn grow(&mut self, bytes: u64) -> Result<u64> {
        let disk = (self.directory.measure)(&self.directory.path);
        let mut evicted = Vec::new();
        let arriving = {
            let mut index = lock(&self.directory.index);
            let capacity = index.capacity(disk);
            check_length(self.length + bytes, capacity)?;
            if !index.may_be_busy(&self.project, bytes, capacity) {
                return Err(Error::UploadsBusy);
            }
            while index.held() + bytes > capacity
                && let Some(name) = index.next_to_evict()
            {
                evicted.extend(self.directory.unlink(&mut index, &name));
            }
            self.length += bytes;
            let share = index.share(&self.project);
            share.arriving += bytes;
            share.arriving
        };
        if !evicted.is_empty() {
            tokio::task::spawn_blocking(move || drop(evicted)).await.map_err(io::Error::other)?;
        }
        Ok(arriving)
    }

    pub(super) fn length(&self) -> u64 {
        self.length
    }

    /// Makes `file` the upload `name`. This blocks.
    pub(super) fn persist(self, file: NamedTempFile, name: &Id) -> io::Result<()> {
        file.as_file().sync_data()?;
        let mut index = lock(&self.directory.index);
        // The file that this replaces may be under another project's name, if an earlier version stored it.
        let project = index.entries.get(name).map_or(&self.project, |old| &old.project).clone();
        file.persist(self.directory.file(name, &project))?;
        index.record(name, &project, self.length, SystemTime::now());
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut index = lock(&self.directory.index);
        let share = index.share(&self.project);
        share.arriving -= self.length;
        share.arriving_files -= 1;
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        // The file may have been deleted by hand and uploaded again, and then has no pin.
        lock(&self.directory.index).change(&self.name, |entry| entry.pins = entry.pins.saturating_sub(1));
    }
}

impl Index {
    fn capacity(&self, disk: DiskSpace) -> u64 {
        (disk.total / 4).min(disk.free.saturating_add(self.held()).saturating_sub(disk_reserve(disk)))
    }

    fn held(&self) -> u64 {
        self.shares.values().map(Share::held).sum()
    }

    fn may_be_busy(&self, project: &Project, more: u64, capacity: u64) -> bool {
        let own = self.shares.get(project).map_or(0, Share::busy);
        let others = self.shares.values().map(Share::busy).sum::<u64>() - own;
        own + more <= capacity.saturating_sub(others) / 2
    }

    fn next_to_evict(&self) -> Option<Id> {
        let largest = self.shares.values().filter(|share| share.idle > 0).max_by_key(|share| share.held())?;
        largest.idle_by_age.first().map(|(_, name)| name.clone())
    }

    fn share(&mut self, project: &Project) -> &mut Share {
        self.shares.entry(project.clone()).or_default()
    }

    fn record(&mut self, name: &Id, project: &Project, length: u64, used_at: SystemTime) {
        let pins = self.remove(name).map_or(0, |old| old.pins);
        self.insert(name, Entry { project: project.clone(), bytes: length + FILE_COST, used_at, pins });
    }

    fn change(&mut self, name: &Id, change: impl FnOnce(&mut Entry)) {
        if let Some(mut entry) = self.remove(name) {
            change(&mut entry);
            self.insert(name, entry);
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

#[cfg(test)]
mod tests {
    use super::*;

    /// With its cost, such a file takes 1 MiB.
    const LENGTH: u64 = (1 << 20) - FILE_COST;

    /// It has room for 8 MiB.
    fn open(path: &Path) -> Arc<Directory> {
        Directory::open_with(path, |_| DiskSpace { total: 32 << 20, free: 1 << 40 }).unwrap()
    }

    fn projects() -> [Project; 2] {
        ["greedy", "modest"].map(|name| name.to_owned().try_into().unwrap())
    }

    async fn begin(directory: &Arc<Directory>, project: &Project) -> Result<(NamedTempFile, Claim)> {
        let (file, mut claim) = directory.create(project).await?;
        file.as_file().set_len(LENGTH)?;
        claim.grow(LENGTH).await.map(|_| (file, claim))
    }

    async fn put(directory: &Arc<Directory>, project: &Project, count: usize) -> Vec<Id> {
        let names: Vec<_> = (0..count).map(|_| Id::random()).collect();
        for name in &names {
            let (file, claim) = begin(directory, project).await.unwrap();
            claim.persist(file, name).unwrap();
        }
        names
    }

    fn present(directory: &Directory, names: &[Id]) -> Vec<Id> {
        names.iter().filter(|name| directory.read(name, None).unwrap().is_some()).cloned().collect()
    }

    #[tokio::test]
    async fn a_flood_evicts_its_own_oldest_files_and_no_pinned_one() {
        let (path, [greedy, modest]) = (tempfile::tempdir().unwrap(), projects());
        let few = put(&open(path.path()), &modest, 3).await;
        let directory = open(path.path());
        let needed = put(&directory, &greedy, 1).await;
        let _pin = directory.pin(&needed[0]).unwrap().unwrap();
        let flood = put(&directory, &greedy, 20).await;
        assert_eq!(present(&directory, &few), few);
        assert_eq!(present(&directory, &needed), needed);
        assert_eq!(present(&directory, &flood), flood[16..]);
        assert_eq!(fs::read_dir(path.path()).unwrap().count(), 8);
    }

    #[tokio::test]
    async fn one_projects_busy_files_leave_room_for_another() {
        let (path, [greedy, modest]) = (tempfile::tempdir().unwrap(), projects());
        let directory = open(path.path());
        let names = put(&directory, &greedy, 8).await;
        let mut pins: Vec<_> = names.iter().filter_map(|name| directory.pin(name).unwrap()).collect();
        assert_eq!(pins.len(), 4);
        pins.pop();
        let arriving = begin(&directory, &greedy).await.unwrap();
        assert!(matches!(begin(&directory, &greedy).await, Err(Error::UploadsBusy)));
        put(&directory, &modest, 2).await;
        drop(arriving);
        put(&directory, &greedy, 1).await;
        assert!(matches!(directory.check_length(4 << 20), Err(Error::NoSpace { mib: 3 })));
    }

    #[tokio::test]
    async fn nothing_is_taken_from_the_last_of_the_disk() {
        let path = tempfile::tempdir().unwrap();
        let full = Directory::open_with(path.path(), |_| DiskSpace { total: 1 << 40, free: 8 << 30 });
        assert!(matches!(begin(&full.unwrap(), &Project::default()).await, Err(Error::NoSpace { mib: 0 })));
    }

    #[test]
    fn a_scan_keeps_an_earlier_versions_files_and_deletes_stale_ones() {
        let (path, names) = (tempfile::tempdir().unwrap(), [Id::random(), Id::random()]);
        File::create(path.path().join(names[0].as_str())).unwrap();
        for stale in [names[1].as_str(), ".tmp123"] {
            File::create(path.path().join(stale)).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        }
        assert_eq!(present(&open(path.path()), &names), names[..1]);
        assert_eq!(fs::read_dir(path.path()).unwrap().count(), 1);
    }
}
