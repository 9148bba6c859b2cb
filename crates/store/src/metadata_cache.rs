//! Local copies of the manifests and states in a remote bucket, so that a server that starts during an outage can still
//! restore what it has cached. The API server and the storage daemon share the directory. Volumes' chunks have such a
//! cache too.
//!
//! Since this is only a cache, failures are ignored and nothing is synced. A checksum detects a torn copy.

use std::cmp::Reverse;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::SystemTime;

use aenv_types::Id;
use bytes::Bytes;
use tempfile::NamedTempFile;

const MAX_BYTES: u64 = 64 << 20;
/// The least disk space that a file takes.
const BLOCK: u64 = 4096;

pub(crate) struct MetadataCache {
    directory: PathBuf,
    max_bytes: u64,
    /// How much this process has added since it last pruned.
    added_bytes: AtomicU64,
}

impl MetadataCache {
    pub(crate) fn new(directory: PathBuf) -> Self {
        Self::of_size(directory, MAX_BYTES)
    }

    pub(crate) fn of_size(directory: PathBuf, max_bytes: u64) -> Self {
        // The first addition prunes, because earlier processes may each have added a little.
        Self { directory, max_bytes, added_bytes: max_bytes.into() }
    }

    pub(crate) fn get(&self, id: &Id) -> Option<Bytes> {
        let file = fs::read(self.directory.join(id.as_str())).ok()?;
        let (checksum, bytes) = file.split_first_chunk()?;
        let is_whole = u32::from_le_bytes(*checksum) == crc32c::crc32c(bytes) && !bytes.is_empty();
        is_whole.then(|| Bytes::from(file).slice(size_of::<u32>()..))
    }

    /// Marks a copy as recently used, which delays its eviction.
    pub(crate) fn touch(&self, id: &Id) {
        let _ =
            File::open(self.directory.join(id.as_str())).and_then(|it| it.set_modified(SystemTime::now()));
    }

    pub(crate) fn put(&self, id: &Id, bytes: &[u8]) {
        let _ = self.write(id, bytes);
        let size = (bytes.len() as u64).next_multiple_of(BLOCK);
        if self.added_bytes.fetch_add(size, Relaxed) >= self.max_bytes / 16 {
            self.added_bytes.store(0, Relaxed);
            self.prune();
        }
    }

    fn write(&self, id: &Id, bytes: &[u8]) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(&self.directory)?;
        let mut file = NamedTempFile::new_in(&self.directory)?;
        file.write_all(&crc32c::crc32c(bytes).to_le_bytes())?;
        file.write_all(bytes)?;
        Ok(file.persist(self.directory.join(id.as_str())).map(drop)?)
    }

    /// Deletes the least recently used copies until the rest fit the bound.
    fn prune(&self) {
        let describe = |entry: fs::DirEntry| {
            let file = entry.metadata().ok()?;
            Some((Reverse(file.modified().ok()?), file.len(), entry.path()))
        };
        let mut files: Vec<_> =
            fs::read_dir(&self.directory).into_iter().flatten().flatten().filter_map(describe).collect();
        files.sort_unstable();
        let mut total = 0;
        for (_, size, path) in files {
            total += size.next_multiple_of(BLOCK);
            if total > self.max_bytes {
                let _ = fs::remove_file(path);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_stays_bounded_keeps_what_is_used_and_gives_no_torn_copy() {
        let home = tempfile::tempdir().unwrap();
        let cache = MetadataCache::of_size(home.path().into(), 8 * BLOCK);
        let used = Id::random();
        cache.put(&used, b"used");
        for _ in 0..50 {
            cache.touch(&used);
            cache.put(&Id::random(), b"once");
        }
        assert!(fs::read_dir(home.path()).unwrap().count() <= 9);
        assert_eq!(cache.get(&used).unwrap(), &b"used"[..]);

        for torn in [&[0; 8][..], &[0; 4], &[]] {
            fs::write(home.path().join(used.as_str()), torn).unwrap();
            assert_eq!(cache.get(&used), None);
        }
    }
}
