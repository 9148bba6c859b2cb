//! Objects that are not in the bucket yet. The API server and the storage daemon add them, and the daemon uploads them.
//!
//! Adding an object syncs nothing, so that a pause is quick. The uploader soon syncs each file and makes it read-only.
//! A file that is still writable after a reboot may be torn, and is dropped.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, UNIX_EPOCH};

use aenv_sync::lock;
use aenv_types::{GcRoot, Id};
use bytes::Bytes;
use serde::de::DeserializeOwned;
use tempfile::NamedTempFile;

use crate::reserve::put_in_spare_file;
use crate::{Shelf, about, document, found, is_disk_full};

pub(crate) struct Staging {
    pub(crate) directory: PathBuf,
    /// Distinguishes this directory from every other staging directory on any host, until the next boot.
    pub(crate) id: Id,
    last_serial: Mutex<u128>,
}

/// Returns the holder of a staged GC root. Its file is named `SERIAL-HOLDER`, so that versions upload in order.
pub(crate) fn holder_of(entry: &str) -> Option<Id> {
    entry.split_once('-')?.1.to_owned().try_into().ok()
}

impl Staging {
    pub(crate) fn open(directory: &Path) -> io::Result<Self> {
        for &shelf in Shelf::ALL {
            DirBuilder::new().recursive(true).mode(0o700).create(directory.join(shelf.name()))?;
        }
        let boot = fs::read("/proc/sys/kernel/random/boot_id")?;
        let last_boot = directory.join("boot");
        let inode = directory.metadata()?;
        let id = Id::derived(&[&boot, &inode.dev().to_le_bytes(), &inode.ino().to_le_bytes()]);
        let staging = Self { directory: directory.into(), id, last_serial: Mutex::default() };
        if found(fs::read(&last_boot))?.as_ref() != Some(&boot) {
            staging.drop_unsynced()?;
            fs::write(last_boot, boot)?;
        }
        let last = staging.names(Shelf::Roots)?.pop();
        *lock(&staging.last_serial) = last.and_then(|name| name.split('-').next()?.parse().ok()).unwrap_or(0);
        Ok(staging)
    }

    pub(crate) fn path(&self, shelf: Shelf, name: &str) -> PathBuf {
        self.directory.join(shelf.name()).join(name)
    }

    pub(crate) fn contains(&self, shelf: Shelf, name: &str) -> bool {
        self.path(shelf, name).exists()
    }

    pub(crate) fn read(&self, shelf: Shelf, name: &str) -> io::Result<Option<Bytes>> {
        Ok(found(fs::read(self.path(shelf, name)))?.map(Into::into))
    }

    pub(crate) fn document<T: DeserializeOwned>(&self, shelf: Shelf, name: &str) -> io::Result<Option<T>> {
        self.read(shelf, name)?.map(|bytes| document::decode(&bytes)).transpose()
    }

    pub(crate) fn remove(&self, shelf: Shelf, name: &str) -> io::Result<()> {
        fs::remove_file(self.path(shelf, name))
    }

    /// Lists what starts an upload: the GC roots in their order, and then the conversions.
    pub(crate) fn waiting(&self) -> io::Result<Vec<(Shelf, String)>> {
        let on = |shelf| self.names(shelf).map(|names| names.into_iter().map(move |name| (shelf, name)));
        Ok(on(Shelf::Roots)?.chain(on(Shelf::Conversions)?).collect())
    }

    /// Returns the names on a shelf, sorted.
    pub(crate) fn names(&self, shelf: Shelf) -> io::Result<Vec<String>> {
        let names =
            fs::read_dir(self.path(shelf, ""))?.map(|entry| Ok(entry?.file_name().display().to_string()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        Ok(names)
    }

    /// Adds an object atomically. If the name exists already, the existing object stays.
    pub(crate) fn put(
        &self,
        shelf: Shelf,
        name: &str,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self.path(shelf, name);
        let stored = NamedTempFile::new_in(self.path(shelf, "")).and_then(|mut file| {
            write(file.as_file_mut())?;
            file.persist_noclobber(&path).map_err(io::Error::from)
        });
        match stored {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(about(path.display(), &error)),
            _ => Ok(()),
        }
    }

    pub(crate) fn put_root(&self, holder: &Id, bytes: &[u8]) -> io::Result<()> {
        // The lock is held until the file exists, so that roots appear in the order of their serial numbers.
        let mut serial = lock(&self.last_serial);
        *serial = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().max(*serial + 1);
        let name = format!("{serial:020}-{holder}");
        match self.put(Shelf::Roots, &name, |file| file.write_all(bytes)) {
            // A deletion frees space, so it must work on a full disk.
            Err(error) if is_disk_full(&error) && document::decode::<GcRoot>(bytes)?.has_ended() => {
                let path = self.path(Shelf::Roots, &name);
                put_in_spare_file(&self.directory, &path, |file| file.write_all(bytes)).or(Err(error))
            }
            outcome => outcome,
        }
    }

    /// Syncs a file and marks it as synced, unless it has been uploaded meanwhile.
    pub(crate) fn secure(&self, shelf: Shelf, name: &str) -> io::Result<()> {
        let Some(file) = found(File::open(self.path(shelf, name)))? else { return Ok(()) };
        file.sync_all().and_then(|()| file.set_permissions(Permissions::from_mode(0o400)))
    }

    pub(crate) fn is_secure(&self, shelf: Shelf, name: &str) -> bool {
        fs::metadata(self.path(shelf, name)).is_ok_and(|file| file.permissions().readonly())
    }

    /// The marker of a manifest that was dropped after a reboot, and so is not in the bucket either.
    pub(crate) fn lost_file(&self, manifest: &str) -> PathBuf {
        self.directory.join(format!("lost-{manifest}"))
    }

    pub(crate) fn bytes(&self) -> u64 {
        Shelf::ALL.iter().map(|shelf| allocated_bytes(&self.path(*shelf, ""))).sum()
    }

    /// The file that holds the uploader's last error, for as long as uploads fail.
    pub(crate) fn upload_error_file(&self) -> PathBuf {
        self.directory.join("trouble")
    }

    /// The same for an object that fails while others can be uploaded.
    pub(crate) fn stuck_upload_file(&self) -> PathBuf {
        self.directory.join("stuck")
    }

    /// Deletes the files that have not been open for `max_age`. Call it only while no root is waiting.
    pub(crate) fn sweep(&self, max_age: Duration, is_open: impl Fn(&Id) -> bool) {
        let shelves = Shelf::ALL.iter().flat_map(|shelf| fs::read_dir(self.path(*shelf, "")));
        for file in shelves.flatten().flatten() {
            let Ok(metadata) = file.metadata() else { continue };
            // The age is by ctime, which linking sets: the last write to a layer may be long before its seal.
            let changed = UNIX_EPOCH + Duration::from_secs(metadata.ctime().unsigned_abs());
            if Id::try_from(file.file_name().display().to_string()).is_ok_and(|id| is_open(&id)) {
                // Reset its ctime, because its last user may close it just before a root names it.
                let _ = fs::set_permissions(file.path(), metadata.permissions());
            } else if changed.elapsed().is_ok_and(|age| age > max_age) {
                let _ = fs::remove_file(file.path());
            }
        }
    }

    fn drop_unsynced(&self) -> io::Result<()> {
        for &shelf in Shelf::ALL {
            for entry in fs::read_dir(self.path(shelf, ""))? {
                let entry = entry?;
                if entry.metadata()?.permissions().readonly() {
                    continue;
                }
                let path = entry.path();
                tracing::warn!("dropping {}, which the host's last stop may have torn", path.display());
                if shelf == Shelf::Manifests {
                    File::create(self.lost_file(&entry.file_name().to_string_lossy()))?;
                }
                fs::remove_file(path)?;
            }
        }
        Ok(())
    }
}

/// The disk space used by the files directly in `directory`.
pub fn allocated_bytes(directory: &Path) -> u64 {
    let files = fs::read_dir(directory).into_iter().flatten().flatten();
    files.filter_map(|file| file.metadata().ok()).map(|file| file.blocks() * 512).sum()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Store;
    use aenv_types::Snapshot;

    #[test]
    fn a_reboot_drops_what_was_not_synced_and_that_is_not_called_durable() {
        let home = tempfile::tempdir().unwrap();
        let open = || Store::in_directory(home.path());
        let store = open();
        let [synced, torn] = [(); 2].map(|()| store.put_manifest(&Snapshot::default()).unwrap());
        store.staging().secure(Shelf::Manifests, synced.as_str()).unwrap();
        assert!(open().manifest(&torn).is_ok(), "a restart of the server drops nothing");

        fs::write(home.path().join("staging/boot"), "an earlier one").unwrap();
        let store = open();
        assert!(
            store.manifest(&synced).is_ok() && store.manifest(&torn).is_err() && !store.is_durable(&torn)
        );
    }
}
