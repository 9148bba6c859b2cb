//! Writes a file so that a failure leaves the old content.
//!
//! Renaming a new file over the old one would do that, but would cut off its hard links, open descriptors and watchers.
//! So the content is first received whole, and then copied into the old file. Every step that can fail for lack of
//! space comes before the first old byte changes.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{FallocateFlags, MemfdFlags, OFlags, XattrFlags};
use rustix::io::Errno;

use super::entry::METADATA_PREFIX;
use crate::os::create_directories;
use crate::xattr;

const CHUNK: usize = 128 << 10;
/// Content up to this size waits in memory, so that a full disk does not stop a small file from being replaced.
const MAX_IN_MEMORY: u64 = 1 << 20;

/// Extended attributes, with their whole names.
pub(super) type Metadata = Vec<(Vec<u8>, Vec<u8>)>;

pub(super) struct FileWriter<'a> {
    pub(super) path: &'a Path,
    pub(super) owner: (u32, u32),
    /// This replaces the file's existing metadata.
    pub(super) metadata: &'a Metadata,
    /// A directory on the disk that nobody watches.
    pub(super) scratch: &'a File,
}

impl FileWriter<'_> {
    pub(super) fn write(&self, content: impl Read) -> io::Result<()> {
        let mut content = io::BufReader::with_capacity(CHUNK, content);
        create_directories(self.path.parent().unwrap_or(self.path), self.owner)?;
        match self.path.metadata() {
            Ok(old) if old.is_file() => self.replace(&self.spool(content)?),
            // A device or a FIFO has no content to lose, and keeps its owner because others use it.
            Ok(_) => {
                io::copy(&mut content, &mut File::create(self.path)?)?;
                self.set_metadata(self.metadata)
            }
            Err(error) if error.kind() == ErrorKind::NotFound => self.create(content),
            Err(error) => Err(error),
        }
    }

    fn create(&self, mut content: impl Read) -> io::Result<()> {
        let mut file = File::create(self.path)?;
        let written = self.own(&file).and_then(|()| io::copy(&mut content, &mut file));
        let written = written.and_then(|_| self.set_metadata(self.metadata));
        // A different length means that someone else has written the file since, such as the client's retry.
        if written.is_err() && file.stream_position()? == file.metadata()?.len() {
            // If the path is a link, the link existed before and must stay.
            fs::remove_file(self.path.canonicalize()?)?;
        }
        written
    }

    fn spool(&self, mut content: impl Read) -> io::Result<File> {
        let mut start = Vec::new();
        let length = content.by_ref().take(MAX_IN_MEMORY + 1).read_to_end(&mut start)? as u64;
        let mut spool = File::from(if length > MAX_IN_MEMORY {
            rustix::fs::openat(
                self.scratch,
                ".",
                OFlags::RDWR | OFlags::TMPFILE | OFlags::CLOEXEC,
                0o600.into(),
            )?
        } else {
            rustix::fs::memfd_create("upload", MemfdFlags::CLOEXEC)?
        });
        spool.write_all(&start)?;
        io::copy(&mut content, &mut spool)?;
        Ok(spool)
    }

    fn replace(&self, spool: &File) -> io::Result<()> {
        let length = spool.metadata()?.len();
        // Truncating on open spares overlayfs from copying up the image's file, which takes space.
        let file = File::options().write(true).create(true).truncate(length == 0).open(self.path)?;
        let old = file.metadata()?;
        let old_metadata = self.current_metadata();
        let overlap = length.min(old.len());

        let prepared = allocate(&file, overlap)
            .and_then(|()| transfer(spool, &file, overlap..length))
            .and_then(|()| self.set_metadata(self.metadata));
        if let Err(error) = prepared {
            let restored = file.set_len(old.len()).and_then(|()| self.set_metadata(&old_metadata));
            // The first error is the one that tells the client what to do.
            let _ = restored.and_then(|()| file.set_modified(old.modified()?));
            return Err(error);
        }
        transfer(spool, &file, 0..overlap)?;
        if length < old.len() {
            file.set_len(length)?;
        }
        // Files in /proc refuse `chown`, even to the owner that they have.
        self.own(&file)
            .or_else(|error| if (old.uid(), old.gid()) == self.owner { Ok(()) } else { Err(error) })
    }

    fn own(&self, file: &File) -> io::Result<()> {
        std::os::unix::fs::fchown(file, Some(self.owner.0), Some(self.owner.1))
    }

    fn current_metadata(&self) -> Metadata {
        xattr::read(self.path, |name| name.starts_with(METADATA_PREFIX.as_bytes()))
    }

    fn set_metadata(&self, metadata: &Metadata) -> io::Result<()> {
        for (name, _) in self.current_metadata() {
            rustix::fs::removexattr(self.path, name)?;
        }
        for (name, value) in metadata {
            rustix::fs::setxattr(self.path, name, value, XattrFlags::empty())?;
        }
        Ok(())
    }
}

/// Fills any holes in the first `length` bytes, so that overwriting those takes no more space.
fn allocate(file: &File, length: u64) -> io::Result<()> {
    match rustix::fs::fallocate(file, FallocateFlags::KEEP_SIZE, 0, length) {
        // A length of zero is invalid.
        Ok(()) | Err(Errno::OPNOTSUPP | Errno::INVAL) => Ok(()),
        Err(error) => Err(error.into()),
    }
}

/// Copies `range` to the same offset in `file`, and frees the spool's blocks as it goes so that `file` can use them.
fn transfer(spool: &File, file: &File, range: Range<u64>) -> io::Result<()> {
    let mut buffer = vec![0; CHUNK];
    for at in range.clone().step_by(CHUNK) {
        let chunk = &mut buffer[..usize::try_from(range.end - at).map_or(CHUNK, |left| left.min(CHUNK))];
        spool.read_exact_at(chunk, at)?;
        // Where this fails, the write only needs more free space.
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let _ = rustix::fs::fallocate(spool, flags, at, chunk.len() as u64);
        file.write_all_at(chunk, at)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Broken;

    impl Read for Broken {
        fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
            Err(ErrorKind::ConnectionReset.into())
        }
    }

    fn write(path: &Path, content: impl Read) -> io::Result<()> {
        let scratch = &File::open(path.parent().unwrap()).unwrap();
        let own = scratch.metadata().unwrap();
        FileWriter { path, owner: (own.uid(), own.gid()), metadata: &Vec::new(), scratch }.write(content)
    }

    #[test]
    fn a_file_of_any_length_replaces_one_of_any_other_in_place() {
        let directory = tempfile::tempdir().unwrap();
        let [path, link] = ["file", "link"].map(|name| directory.path().join(name));
        write(&path, io::empty()).and_then(|()| fs::hard_link(&path, &link)).unwrap();
        for (step, length) in (1..).zip([5, 3_000_001, 1_500_000, 2_000_003, 7, 0]) {
            let content: Vec<u8> = (0..=250).cycle().skip(step).take(length).collect();
            write(&path, &content[..]).unwrap();
            assert!(fs::read(&link).unwrap() == content, "{length}");
        }
    }

    #[test]
    fn a_broken_upload_leaves_what_was_there() {
        let directory = tempfile::tempdir().unwrap();
        let [old, new, link] = ["old", "new", "link"].map(|name| directory.path().join(name));
        fs::write(&old, "whole").and_then(|()| std::os::unix::fs::symlink(&new, &link)).unwrap();
        for path in [&old, &new, &link] {
            assert!(write(path, io::repeat(7).take(2 << 20).chain(Broken)).is_err());
        }
        assert_eq!(fs::read_to_string(&old).unwrap(), "whole");
        assert!(!new.exists() && link.is_symlink());
    }
}
