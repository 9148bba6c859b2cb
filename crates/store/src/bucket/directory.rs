//! A bucket in a directory, which several hosts may write at once: it needs only renames, and no locks.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use bytes::Bytes;
use tempfile::NamedTempFile;

use super::{Bucket, Content, Listing, Object, Piece};
use crate::reserve::put_in_spare_file;
use crate::{Shelf, found, in_memory, is_disk_full};

pub(super) struct Directory {
    root: PathBuf,
    is_local: bool,
    /// The directory that has the spare files.
    staging: PathBuf,
}

impl Directory {
    pub(super) fn open(root: &Path, staging: &Path) -> io::Result<Self> {
        for &shelf in Shelf::ALL {
            DirBuilder::new().recursive(true).mode(0o700).create(root.join(shelf.name()))?;
        }
        let is_local = root.metadata()?.dev() == staging.metadata()?.dev();
        Ok(Self { root: root.canonicalize()?, is_local, staging: staging.into() })
    }

    /// A filesystem that is not mounted must not look like one that has lost the object.
    fn file(&self, key: &str) -> io::Result<File> {
        let path = self.root.join(key);
        File::open(&path).map_err(|error| match path.parent().is_some_and(Path::is_dir) {
            true => error,
            false => io::Error::other(format!("{} is not there", self.root.display())),
        })
    }
}

impl Bucket for Directory {
    fn get(&self, key: &str) -> io::Result<Bytes> {
        self.read(key, 0..u64::MAX).map(|piece| piece.bytes)
    }

    fn read(&self, key: &str, range: Range<u64>) -> io::Result<Piece> {
        let file = self.file(key)?;
        let size = file.metadata()?.len();
        let mut bytes = vec![0; in_memory(range.end.min(size).saturating_sub(range.start))];
        file.read_exact_at(&mut bytes, range.start)?;
        Ok(Piece { start: range.start, bytes: bytes.into(), size })
    }

    fn put(&self, key: &str, content: Content<'_>) -> io::Result<()> {
        let path = self.root.join(key);
        match write(&path, content) {
            // Deletion and collection must work on a full disk, and the documents that they write are small.
            Err(error) if is_disk_full(&error) && self.is_local => {
                put_in_spare_file(&self.staging, &path, content).or(Err(error))
            }
            outcome => outcome,
        }
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        found(fs::remove_file(self.root.join(key))).map(drop)
    }

    fn list(&self, shelf: &str) -> Listing<'_> {
        let describe = |entry: io::Result<fs::DirEntry>| {
            let entry = entry?;
            let Some(file) = found(entry.metadata())? else { return Ok(None) };
            let name = entry.file_name().display().to_string();
            Ok(Some(Object { name, size: file.len(), modified: file.modified()? }))
        };
        match fs::read_dir(self.root.join(shelf)) {
            Ok(entries) => Box::new(entries.map(describe).filter_map(Result::transpose)),
            Err(error) => Box::new(std::iter::once(Err(error))),
        }
    }

    fn local(&self) -> Option<&PathBuf> {
        self.is_local.then_some(&self.root)
    }
}

fn write(path: &Path, content: Content<'_>) -> io::Result<()> {
    let shelf = path.parent().unwrap_or(path);
    let file = NamedTempFile::new_in(shelf)?;
    let mut output = BufWriter::with_capacity(1 << 20, file.as_file());
    content(&mut output).and_then(|()| output.flush())?;
    drop(output);
    file.as_file().sync_all()?;
    file.persist(path)?;
    File::open(shelf)?.sync_all()
}
