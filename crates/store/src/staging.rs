//! What is not yet in the bucket. The API server and the volume server both add to it, and the latter empties it.
//!
//! Adding syncs nothing, so that a pause is quick. The uploader soon syncs each file and makes it read-only;
//! what is still writable after a reboot may be torn, and is dropped.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::UNIX_EPOCH;

use aenv_sync::lock;
use aenv_types::{GcRoot, Id};
use tempfile::NamedTempFile;

use crate::reserve::SpareFiles;
use crate::{Shelf, about, document, found, is_disk_full};

pub(crate) struct Staging {
    pub(crate) directory: PathBuf,
    /// Tells it from any other staging directory on any host, until the next boot.
    pub(crate) id: Id,
    last_serial: Mutex<u128>,
}

/// A root waits as `SERIAL-ID`, so that its versions go up in order.
pub(crate) fn holder_of(entry: &str) -> Option<Id> {
    entry.split_once('-')?.1.to_owned().try_into().ok()
}

impl Staging {
    pub(crate) fn open(directory: &Path) -> io::Result<Self> {
        for shelf in Shelf::ALL {
            DirBuilder::new().recursive(true).mode(0o700).create(directory.join(shelf.name()))?;
        }
        let (boot, witness) = (fs::read("/proc/sys/kernel/random/boot_id")?, directory.join("boot"));
        let inode = directory.metadata()?;
        let id = Id::derived(&[&boot, &inode.dev().to_le_bytes(), &inode.ino().to_le_bytes()]);
        let staging = Self { directory: directory.into(), id, last_serial: Mutex::default() };
        if found(fs::read(&witness))?.as_ref() != Some(&boot) {
            staging.drop_unsynced()?;
            fs::write(witness, boot)?;
        }
        let last = staging.names(Shelf::Roots)?.pop();
        *lock(&staging.last_serial) = last.and_then(|name| name.split('-').next()?.parse().ok()).unwrap_or(0);
        Ok(staging)
    }

    pub(crate) fn path(&self, shelf: Shelf, name: &str) -> PathBuf {
        self.directory.join(shelf.name()).join(name)
    }

    /// In order.
    pub(crate) fn names(&self, shelf: Shelf) -> io::Result<Vec<String>> {
        let names =
            fs::read_dir(self.path(shelf, ""))?.map(|entry| Ok(entry?.file_name().display().to_string()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.retain(|name| !name.starts_with('.'));
        names.sort();
        Ok(names)
    }

    /// What already has the name stays.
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
        // Held throughout, so that no entry appears before one that was made earlier.
        let mut serial = lock(&self.last_serial);
        *serial = UNIX_EPOCH.elapsed().unwrap_or_default().as_micros().max(*serial + 1);
        let name = format!("{serial:020}-{holder}");
        match self.put(Shelf::Roots, &name, |file| file.write_all(bytes)) {
            // A deletion is what frees space, so it must not need any.
            Err(error) if is_disk_full(&error) && document::decode::<GcRoot>(bytes)?.has_ended() => {
                let spares = SpareFiles::of(&self.directory);
                spares.put(&self.path(Shelf::Roots, &name), |file| file.write_all(bytes)).or(Err(error))
            }
            outcome => outcome,
        }
    }

    /// Makes a file outlast a power cut, unless it has gone up meanwhile.
    pub(crate) fn secure(&self, shelf: Shelf, name: &str) -> io::Result<()> {
        let Some(file) = found(File::open(self.path(shelf, name)))? else { return Ok(()) };
        file.sync_all().and_then(|()| file.set_permissions(Permissions::from_mode(0o400)))
    }

    pub(crate) fn is_secure(&self, shelf: Shelf, name: &str) -> bool {
        fs::metadata(self.path(shelf, name)).is_ok_and(|file| file.permissions().readonly())
    }

    /// Its mark that a manifest was dropped, and so is not in the bucket either.
    pub(crate) fn lost_file(&self, manifest: &str) -> PathBuf {
        self.directory.join(format!("lost-{manifest}"))
    }

    pub(crate) fn bytes(&self) -> u64 {
        Shelf::ALL.iter().map(|shelf| allocated_bytes(&self.path(*shelf, ""))).sum()
    }

    /// Where the uploader says why it is stuck, while it is.
    pub(crate) fn trouble_file(&self) -> PathBuf {
        self.directory.join("trouble")
    }

    fn drop_unsynced(&self) -> io::Result<()> {
        for shelf in Shelf::ALL {
            for entry in fs::read_dir(self.path(shelf, ""))? {
                let entry = entry?;
                if !entry.metadata()?.permissions().readonly() {
                    tracing::warn!(
                        "dropping {}, which the host's last stop may have torn",
                        entry.path().display()
                    );
                    if shelf == Shelf::Manifests {
                        File::create(self.lost_file(&entry.file_name().to_string_lossy()))?;
                    }
                    fs::remove_file(entry.path())?;
                }
            }
        }
        Ok(())
    }
}

/// Of the files directly in `directory`.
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
        let open = || {
            Store::open(&home.path().join("store").to_string_lossy(), &home.path().join("staging")).unwrap()
        };
        let store = open();
        let [synced, torn] = [(); 2].map(|()| store.put_manifest(&Snapshot::default()).unwrap());
        store.staging.secure(Shelf::Manifests, synced.as_str()).unwrap();
        assert!(open().manifest(&torn).is_ok(), "a restart of the server drops nothing");

        fs::write(home.path().join("staging/boot"), "an earlier one").unwrap();
        let store = open();
        assert!(
            store.manifest(&synced).is_ok() && store.manifest(&torn).is_err() && !store.is_durable(&torn)
        );
    }
}
