//! A store in a local directory.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use aenv_layer::{FileSource, Layer};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;

use crate::Id;

/// The version of every JSON document in the store.
const DOCUMENT_VERSION: u32 = 1;

#[derive(Clone, Copy, Debug)]
pub enum Shelf {
    Layers,
    /// VMM state files, in the VMM's own format.
    States,
    Manifests,
    /// What the conversion of an OCI layer found.
    Conversions,
}

impl Shelf {
    const ALL: [Self; 4] = [Self::Layers, Self::States, Self::Manifests, Self::Conversions];

    fn name(self) -> &'static str {
        match self {
            Self::Layers => "layers",
            Self::States => "states",
            Self::Manifests => "manifests",
            Self::Conversions => "conversions",
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    #[serde(flatten)]
    document: T,
}

/// An object appears whole or not at all, and never changes.
#[derive(Clone)]
pub struct Store {
    root: PathBuf,
}

impl Store {
    pub fn open(root: &Path) -> io::Result<Self> {
        for shelf in Shelf::ALL {
            fs::create_dir_all(root.join(shelf.name())).map_err(|error| about(root, &error))?;
        }
        Ok(Self { root: root.canonicalize()? })
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn path(&self, shelf: Shelf, id: &Id) -> PathBuf {
        self.root.join(shelf.name()).join(id.as_str())
    }

    pub fn contains(&self, shelf: Shelf, id: &Id) -> bool {
        self.path(shelf, id).exists()
    }

    /// Stores `file`, which must never change again: on the same filesystem it is linked, not copied.
    /// An object that already has the ID stays.
    pub fn put_file(&self, shelf: Shelf, id: &Id, file: &Path) -> io::Result<()> {
        match fs::hard_link(file, self.path(shelf, id)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => {
                self.put_with(shelf, id, |out| io::copy(&mut File::open(file)?, out).map(drop))
            }
            _ => Ok(()),
        }
    }

    /// Stores what `write` writes. An object that already has the ID stays.
    pub fn put_with(
        &self,
        shelf: Shelf,
        id: &Id,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        let path = self.path(shelf, id);
        let stored = NamedTempFile::new_in(self.root.join(shelf.name())).and_then(|mut file| {
            write(file.as_file_mut())?;
            file.persist_noclobber(&path).map_err(io::Error::from)
        });
        match stored {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => Err(about(&path, &error)),
            _ => Ok(()),
        }
    }

    pub fn layer(&self, id: &Id) -> io::Result<Layer> {
        let path = self.path(Shelf::Layers, id);
        FileSource::open(&path).and_then(Layer::open).map_err(|error| about(&path, &error))
    }

    pub fn put_document(&self, shelf: Shelf, id: &Id, document: &impl Serialize) -> io::Result<()> {
        let bytes = serde_json::to_vec(&Versioned { version: DOCUMENT_VERSION, document })?;
        self.put_with(shelf, id, |out| out.write_all(&bytes))
    }

    /// For a document whose ID is reused for ever: a power cut leaves it whole, with all it `names`, or absent.
    pub fn put_durably(
        &self,
        shelf: Shelf,
        id: &Id,
        document: &impl Serialize,
        names: &[(Shelf, &Id)],
    ) -> io::Result<()> {
        names.iter().try_for_each(|(shelf, id)| File::open(self.path(*shelf, id))?.sync_all())?;
        let bytes = serde_json::to_vec(&Versioned { version: DOCUMENT_VERSION, document })?;
        self.put_with(shelf, id, |out| out.write_all(&bytes).and_then(|()| out.sync_all()))
    }

    pub fn document<T: DeserializeOwned>(&self, shelf: Shelf, id: &Id) -> io::Result<T> {
        let path = self.path(shelf, id);
        fs::read(&path).and_then(|bytes| parse(&bytes)).map_err(|error| about(&path, &error))
    }

    /// Makes everything stored so far survive a power cut.
    pub fn sync(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.root)?)?)
    }
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    match serde_json::from_slice::<Versioned<()>>(bytes)?.version {
        DOCUMENT_VERSION => Ok(serde_json::from_slice(bytes)?),
        newer => Err(io::Error::other(format!("format version {newer} needs a newer aenv: upgrade it"))),
    }
}

fn about(path: &Path, error: &io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Snapshot;

    const MANIFEST_V1: &str = r#"{"version":1,"shape":{"vcpus":1,"memory_mib":256,"disk_mib":1024},"image":{"layers":[{"id":"a","size":4096},{"id":"b","size":8192}],"defaults":{"env":{"A":"1"},"user":"me","working_dir":null}},"disk":["c"],"memory":{"layers":["d"],"state":"e","platform":{"vmm":"qemu 7.2","cpu":"emulated"}}}"#;

    #[test]
    fn manifest_version_1_keeps_its_form() {
        let directory = tempfile::tempdir().unwrap();
        let (store, id) = (Store::open(directory.path()).unwrap(), Id::random());
        let snapshot: Snapshot = parse(MANIFEST_V1.as_bytes()).unwrap();
        assert_eq!(snapshot.image.placements()[1].offset, 1 << 20);
        store.put_document(Shelf::Manifests, &id, &snapshot).unwrap();
        assert_eq!(fs::read_to_string(store.path(Shelf::Manifests, &id)).unwrap(), MANIFEST_V1);
    }

    #[test]
    fn a_newer_document_asks_for_an_upgrade() {
        let error = parse::<Snapshot>(br#"{"version":2,"shape":"new"}"#).unwrap_err();
        assert!(error.to_string().contains("version 2 needs a newer aenv"), "{error}");
    }

    #[test]
    fn objects_never_change_and_failed_puts_leave_nothing() {
        let directory = tempfile::tempdir().unwrap();
        let (store, id) = (Store::open(directory.path()).unwrap(), Id::random());
        assert!(store.put_with(Shelf::States, &id, |_| Err(io::Error::other("full"))).is_err());
        assert_eq!(fs::read_dir(directory.path().join("states")).unwrap().count(), 0);

        for bytes in ["first", "second"] {
            store.put_with(Shelf::States, &id, |out| out.write_all(bytes.as_bytes())).unwrap();
        }
        assert_eq!(fs::read(store.path(Shelf::States, &id)).unwrap(), b"first");
    }
}
