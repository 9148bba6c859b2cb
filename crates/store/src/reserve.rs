//! Disk space that is set aside, so that deletion and collection still work on a full disk.
//!
//! Space that is released can be taken by whatever is filling the disk. So a small document overwrites the blocks of a
//! spare file, and ballast is only for writers that cannot do that.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use aenv_types::Id;
use rustix::fs::FallocateFlags;
use tempfile::NamedTempFile;

const SPARE_PREFIX: &str = "spare-";
const SPARE_FILES: usize = 512;
const SPARE_FILE_SIZE: usize = 8 << 10;
/// Ballast is allocated only while well over this much stays free.
const MIN_FREE: u64 = 64 << 20;

pub fn is_disk_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

/// The size of a filesystem and how much of it is free, in bytes.
#[derive(Clone, Copy)]
pub struct DiskSpace {
    pub total: u64,
    pub free: u64,
}

impl DiskSpace {
    /// How many bytes imports, uploads, build steps and volumes must leave free.
    pub fn reserve(self) -> u64 {
        (self.total / 10).clamp(128 << 20, 8 << 30)
    }

    /// Measures the filesystem that has `path`. One that reports nothing is taken to have room.
    pub fn of(path: &Path) -> Self {
        let reported = rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0);
        reported.map_or(Self { total: u64::MAX, free: u64::MAX }, |disk| Self {
            total: disk.f_blocks.saturating_mul(disk.f_frsize),
            free: disk.f_bavail.saturating_mul(disk.f_frsize),
        })
    }
}

pub fn free_bytes(path: &Path) -> u64 {
    DiskSpace::of(path).free
}

/// Allocates the first `bytes` of `file`, without changing its size or content.
pub fn preallocate(file: &File, bytes: u64) -> io::Result<()> {
    Ok(rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, bytes)?)
}

/// A file that only takes up space, to give it back when the disk is full.
pub struct Ballast {
    path: PathBuf,
    size: u64,
}

impl Ballast {
    pub fn new(path: PathBuf, size: u64) -> Self {
        Self { path, size }
    }

    /// Grows the ballast back to its full size, if the disk has room to spare.
    pub fn refill(&self) {
        if self.held() < self.size
            && self.free() > MIN_FREE + 2 * self.size
            && let Ok(file) = File::options().append(true).create(true).open(&self.path)
        {
            let _ = rustix::fs::fallocate(file, FallocateFlags::empty(), 0, self.size);
        }
    }

    /// Frees up to `bytes` if the disk has less than `wanted` free. Returns whether it freed any.
    pub fn release(&self, bytes: u64, wanted: u64) -> bool {
        let held = self.held();
        let shrink = |file: File| file.set_len(held.saturating_sub(bytes));
        held > 0
            && self.free() < wanted
            && File::options().write(true).open(&self.path).and_then(shrink).is_ok()
    }

    fn held(&self) -> u64 {
        self.path.metadata().map_or(0, |file| file.len())
    }

    fn free(&self) -> u64 {
        free_bytes(self.path.parent().unwrap_or(&self.path))
    }
}

/// Stores what `content` writes at `path`, atomically and durably, in one of the spare files in `staging`. Fails if it
/// does not fit.
pub(crate) fn put_in_spare_file(
    staging: &Path,
    path: &Path,
    content: impl FnOnce(&mut dyn Write) -> io::Result<()>,
) -> io::Result<()> {
    let mut buffer = io::Cursor::new([0; SPARE_FILE_SIZE]);
    content(&mut buffer)?;
    let directory = path.parent().unwrap_or(path);
    let taken = directory.join(format!(".{}", Id::random()));
    spare_files(staging)?.find(|spare| fs::rename(spare, &taken).is_ok()).ok_or(ErrorKind::StorageFull)?;
    let mut file = File::options().write(true).open(&taken)?;
    file.write_all(buffer.get_ref())?;
    file.set_len(buffer.position())?;
    file.sync_all()?;
    fs::rename(&taken, path)?;
    File::open(directory)?.sync_all()
}

pub(crate) fn refill_spare_files(staging: &Path) -> io::Result<()> {
    for _ in spare_files(staging)?.count()..SPARE_FILES {
        let mut file = NamedTempFile::new_in(staging)?;
        file.write_all(&[0; SPARE_FILE_SIZE])?;
        file.persist(staging.join(format!("{SPARE_PREFIX}{}", Id::random())))?;
    }
    Ok(())
}

/// Lists the small files whose blocks are allocated already. Any process may take one, by renaming it.
fn spare_files(staging: &Path) -> io::Result<impl Iterator<Item = PathBuf>> {
    let is_spare = |file: &fs::DirEntry| file.file_name().to_string_lossy().starts_with(SPARE_PREFIX);
    Ok(fs::read_dir(staging)?.flatten().filter(is_spare).map(|file| file.path()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    #[test]
    fn a_small_document_takes_a_spare_file_and_a_large_one_is_refused() {
        let home = tempfile::tempdir().unwrap();
        let staging = home.path();
        let path = staging.join("document");
        refill_spare_files(staging).unwrap();
        let inodes: Vec<_> =
            spare_files(staging).unwrap().map(|file| file.metadata().unwrap().ino()).collect();

        put_in_spare_file(staging, &path, |output| output.write_all(b"small")).unwrap();
        put_in_spare_file(staging, &path, |output| output.write_all(&[1; SPARE_FILE_SIZE + 1])).unwrap_err();
        assert_eq!(fs::read(&path).unwrap(), b"small");
        assert!(inodes.contains(&path.metadata().unwrap().ino()));
        assert_eq!(spare_files(staging).unwrap().count(), SPARE_FILES - 1);
    }

    #[test]
    fn the_reserve_is_a_tenth_of_the_disk_within_bounds() {
        let reserve_mib = |total_mib: u64| DiskSpace { total: total_mib << 20, free: 0 }.reserve() >> 20;
        assert_eq!([768, 20 << 10, 1 << 20].map(reserve_mib), [128, 2 << 10, 8 << 10]);
    }
}
