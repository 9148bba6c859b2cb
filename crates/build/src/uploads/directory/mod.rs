//! The files of uploads, which take at most a quarter of their disk. The [`Index`] decides which of them stay.

mod index;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use aenv_store::DiskSpace;
use aenv_sync::lock;
use aenv_types::{Id, Project};
use tempfile::NamedTempFile;

use self::index::{FILE_COST, Index};
use crate::cache::LIFETIME;
use crate::{Error, Result};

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

/// The room that an arriving file takes. Dropping the claim gives the room back.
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
    /// `measure` tells how much space the disk under a path has.
    pub(super) fn open(path: &Path, measure: fn(&Path) -> DiskSpace) -> io::Result<Arc<Self>> {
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
            // Release 0.1.0 did not record which project a file belongs to.
            let project = owner.clone().unwrap_or_default();
            if owner.is_none() && fs::rename(file.path(), self.file(&name, &project)).is_err() {
                continue;
            }
            if lock(&self.index).owner(&name).is_none() {
                lock(&self.index).record(&name, &project, metadata.len(), used_at);
            }
            if age > LIFETIME {
                self.evict(&name);
            }
        }
        Ok(())
    }

    /// Opens an upload, and notes that it was used. With `project`, it also finds a file that no scan has seen yet.
    pub(super) fn read(&self, name: &Id, project: Option<&Project>) -> io::Result<Option<File>> {
        let mut index = lock(&self.index);
        let Some(project) = index.owner(name).or(project).cloned() else { return Ok(None) };
        let file = match File::open(self.file(name, &project)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                index.forget(name);
                return Ok(None);
            }
            file => file?,
        };
        let now = SystemTime::now();
        file.set_modified(now)?;
        index.record(name, &project, file.metadata()?.len(), now);
        Ok(Some(file))
    }

    /// Returns `None` if the upload is missing, or its project may have no more busy uploads.
    pub(super) fn pin(self: &Arc<Self>, name: &Id) -> Option<Pin> {
        let disk = (self.measure)(&self.path);
        let mut index = lock(&self.index);
        let capacity = capacity(&index, disk);
        index.pin(name, capacity).then(|| Pin { directory: self.clone(), name: name.clone() })
    }

    /// Deletes an upload, unless it is pinned.
    pub(super) fn evict(&self, name: &Id) {
        let _closed_after_the_lock = self.unlink(&mut lock(&self.index), name);
    }

    /// Refuses a length that would be too great even if no other upload were here.
    pub(super) fn check_length(&self, length: u64) -> Result<()> {
        let disk = (self.measure)(&self.path);
        check_length(length, capacity(&lock(&self.index), disk))
    }

    pub(super) async fn create(self: &Arc<Self>, project: &Project) -> Result<(NamedTempFile, Claim)> {
        lock(&self.index).begin_arrival(project);
        let mut claim = Claim { directory: self.clone(), project: project.clone(), length: 0 };
        claim.grow(0).await?;
        Ok((NamedTempFile::new_in(&self.path)?, claim))
    }

    /// Deletes an unpinned upload and returns its open file. Closing that frees the blocks, which is slow, so the
    /// caller does it after releasing the lock.
    fn unlink(&self, index: &mut Index, name: &Id) -> Option<File> {
        let path = self.file(name, &index.evict(name)?);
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

/// How many bytes all uploads may take together.
fn capacity(index: &Index, disk: DiskSpace) -> u64 {
    (disk.total / 4).min(disk.free.saturating_add(index.held()).saturating_sub(disk.reserve()))
}

fn check_length(length: u64, capacity: u64) -> Result<()> {
    let max = (capacity / 2).saturating_sub(FILE_COST);
    if length > max || max == 0 { Err(Error::NoSpace { mib: max >> 20 }) } else { Ok(()) }
}

impl Claim {
    /// Makes room for `bytes` more. Returns how many bytes the project's unfinished files then have together.
    pub(super) async fn grow(&mut self, bytes: u64) -> Result<u64> {
        let disk = (self.directory.measure)(&self.directory.path);
        let mut evicted = Vec::new();
        let arriving = {
            let mut index = lock(&self.directory.index);
            let capacity = capacity(&index, disk);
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
            index.grow_arrival(&self.project, bytes)
        };
        if !evicted.is_empty() {
            tokio::task::spawn_blocking(|| drop(evicted)).await.map_err(io::Error::from)?;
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
        // A file that release 0.1.0 stored is filed under the default project, and is replaced there.
        let project = index.owner(name).unwrap_or(&self.project).clone();
        file.persist(self.directory.file(name, &project))?;
        index.record(name, &project, self.length, SystemTime::now());
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.directory.index).end_arrival(&self.project, self.length);
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        lock(&self.directory.index).unpin(&self.name);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With its cost, such a file takes 1 MiB.
    const LENGTH: u64 = (1 << 20) - FILE_COST;

    /// It has room for 8 MiB.
    fn open(path: &Path) -> Arc<Directory> {
        Directory::open(path, |_| DiskSpace { total: 32 << 20, free: 1 << 40 }).unwrap()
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
        let _pin = directory.pin(&needed[0]).unwrap();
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
        let mut pins: Vec<_> = names.iter().filter_map(|name| directory.pin(name)).collect();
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
        let full = Directory::open(path.path(), |_| DiskSpace { total: 1 << 40, free: 8 << 30 });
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
