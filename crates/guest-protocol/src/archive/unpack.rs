//! Unpacks a tar stream, and trusts nothing in it.

use std::cell::Cell;
use std::collections::{BTreeMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tar::{Archive, Entry, EntryType, Header};

use super::pack::CHUNK;
use super::paths::{at, refuse_special};

const MAX_HEADER: u64 = 64 << 10;

/// Sets the times of `path` to the header's. If `path` is a link, it is not followed.
pub fn set_times(path: &Path, header: &Header) -> io::Result<()> {
    let time = Timespec { tv_sec: header.mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

/// Writes nothing outside `root`, whatever the archive holds, and replaces a file only once all of it has arrived.
pub struct Unpacker {
    root: PathBuf,
    owner: Option<(u32, u32)>,
    mode_mask: u32,
    /// The directories that this archive has named. Later entries must lie in one of these, and hard links must point
    /// into `files`. A directory that existed before has no header here, and keeps its mode and owner.
    directories: BTreeMap<PathBuf, Option<Header>>,
    files: HashSet<PathBuf>,
}

impl Unpacker {
    /// For an archive from a guest. Set-ID bits are dropped, so its programs cannot gain the receiver's privileges.
    pub fn untrusted(root: PathBuf) -> Self {
        Self { root, owner: None, mode_mask: 0o1777, directories: BTreeMap::new(), files: HashSet::new() }
    }

    pub fn for_owner(root: PathBuf, uid: u32, gid: u32) -> Self {
        Self { owner: Some((uid, gid)), mode_mask: 0o7777, ..Self::untrusted(root) }
    }

    pub fn unpack(mut self, input: impl Read) -> io::Result<()> {
        // A link to a file is written through, as by `cp`.
        self.root = self.root.canonicalize().ok().filter(|target| target.is_file()).unwrap_or(self.root);
        refuse_special(&self.root).map_err(|error| at(&self.root, error))?;
        let unpacked = self.unpack_entries(input);
        // Directories get their modes last, children first, because a mode may forbid writing. This happens after a
        // failure too, because a second attempt would find them existing and leave them as they are.
        let mut made =
            self.directories.iter().rev().filter_map(|(path, header)| Some((path, header.as_ref()?)));
        unpacked.and(made.try_for_each(|(path, header)| self.finish(&File::open(path)?, header)))
    }

    fn unpack_entries(&mut self, input: impl Read) -> io::Result<()> {
        let allowance = Cell::new(MAX_HEADER);
        let mut archive = Archive::new(Limited(input, &allowance));
        for entry in archive.entries()? {
            let mut entry = entry?;
            allowance.set(entry.size().saturating_add(MAX_HEADER));
            let path = self.place(&entry.path()?)?;
            self.unpack_one(&mut entry, &path).map_err(|error| at(&path, error))?;
            allowance.set(MAX_HEADER);
        }
        // A sender that fails still ends its archive properly, so read on to see whether the stream ends in an error.
        io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
    }

    fn place(&self, name: &Path) -> io::Result<PathBuf> {
        let outside = || io::Error::other(format!("the archive's {name:?} is not in one of its directories"));
        let mut path = self.root.clone();
        for part in name.components().filter(|part| *part != Component::CurDir) {
            match part {
                Component::Normal(part) if self.directories.contains_key(&path) => path.push(part),
                _ => return Err(outside()),
            }
        }
        Ok(path)
    }

    fn unpack_one(&mut self, entry: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
        let header = entry.header().clone();
        if header.entry_type().is_dir() {
            let is_new = !path.symlink_metadata().is_ok_and(|existing| existing.is_dir());
            if is_new {
                fs::DirBuilder::new().mode(0o700).create(path)?;
            }
            self.directories.insert(path.into(), is_new.then_some(header));
            return Ok(());
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        let create = |partial: &Path| match header.entry_type() {
            // A link at the root itself could redirect the next copy to any place.
            EntryType::Symlink if path != self.root => std::os::unix::fs::symlink(&target, partial),
            EntryType::Link => {
                fs::hard_link(self.files.get(&self.place(&target)?).ok_or(ErrorKind::NotFound)?, partial)
            }
            EntryType::Regular => {
                let mut file = File::options().write(true).create_new(true).mode(0o600).open(partial)?;
                let written = fill(&mut file, entry).and_then(|()| self.finish(&file, &header));
                written.inspect_err(|_| drop(fs::remove_file(partial)))
            }
            other => Err(io::Error::other(format!("an entry of the kind {other:?} cannot be copied"))),
        };
        let directory = path.parent().unwrap_or(path);
        let partial = tempfile::Builder::new().prefix(".aenv-").make_in(directory, create)?;
        if header.entry_type().is_symlink() {
            let (uid, gid) = self.owner.unzip();
            std::os::unix::fs::lchown(partial.path(), uid, gid)?;
            set_times(partial.path(), &header)?;
        }
        // Renaming one hard link over another of the same file does nothing, and would leave the temporary name.
        let inode = |path: &Path| path.symlink_metadata().map(|file| (file.dev(), file.ino())).ok();
        if !header.entry_type().is_hard_link() || inode(partial.path()) != inode(path) {
            partial.persist(path)?;
        }
        self.files.insert(path.into());
        Ok(())
    }

    fn finish(&self, file: &File, header: &Header) -> io::Result<()> {
        let (uid, gid) = self.owner.unzip();
        std::os::unix::fs::fchown(file, uid, gid)?;
        let modified = UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?));
        file.set_modified(modified.unwrap_or(UNIX_EPOCH))?;
        file.set_permissions(Permissions::from_mode(header.mode()? & self.mode_mask))
    }
}

fn fill(file: &mut File, entry: &mut Entry<'_, impl Read>) -> io::Result<()> {
    let size = entry.size();
    match io::copy(&mut io::BufReader::with_capacity(CHUNK, entry), file)? {
        written if written == size => Ok(()),
        _ => Err(io::Error::new(ErrorKind::UnexpectedEof, "the transfer broke off")),
    }
}

/// A reader that fails past a byte limit. Without it, `tar` would read a name of any length into memory.
struct Limited<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Limited<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        let too_long = || io::Error::other("a header in the archive is over the limit of 64 KiB");
        self.1.set(left.ok_or_else(too_long)?);
        Ok(length)
    }
}

#[cfg(test)]
mod tests {
    use tar::Builder;

    use super::*;
    use crate::archive::pack::pack;

    /// Each entry is a kind, a name and a link's target, written without `tar`'s own checks.
    fn archive(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
        let mut builder = Builder::new(Vec::new());
        for (kind, name, target) in entries {
            let mut header = Header::new_gnu();
            header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
            header.as_old_mut().linkname[..target.len()].copy_from_slice(target.as_bytes());
            header.set_entry_type(*kind);
            header.set_mode(0o6755);
            header.set_size(0);
            header.set_cksum();
            builder.append(&header, io::empty()).unwrap();
        }
        builder.into_inner().unwrap()
    }

    #[test]
    fn a_hostile_archive_stays_inside() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let root = (Directory, ".", "");
        for entries in [
            &[root, (Regular, "../victim", "")][..],
            &[root, (Symlink, "up", ".."), (Regular, "up/victim", "")],
            &[root, (Symlink, "up", ".."), (Directory, "up", ""), (Regular, "up/victim", "")],
            &[root, (Directory, "up", ""), (Symlink, "up", ".."), (Regular, "up/victim", "")],
            &[root, (Link, "same", "../victim")],
            &[(Symlink, ".", ".")],
        ] {
            let outside = tempfile::tempdir().unwrap();
            let victim = outside.path().join("victim");
            fs::write(&victim, "whole").unwrap();
            assert!(
                Unpacker::untrusted(outside.path().join("root")).unpack(&archive(entries)[..]).is_err(),
                "{entries:?}"
            );
            assert_eq!(
                (fs::read(&victim).unwrap(), victim.metadata().unwrap().nlink()),
                (b"whole".into(), 1)
            );
        }
    }

    #[test]
    fn no_temporary_name_is_left() {
        use EntryType::{Directory, Link, Regular, Symlink};
        let (root, file) = ((Directory, ".", ""), (Regular, "a", ""));
        let mut timeless = archive(&[root, (Symlink, "a", "b")]);
        let mut header = Header::from_byte_slice(&timeless[512..1024]).clone();
        header.as_old_mut().mtime.fill(b'x');
        header.set_cksum();
        timeless[512..1024].copy_from_slice(header.as_bytes());
        for (tar, is_valid, names) in [
            (archive(&[(Regular, ".", ""), (Link, ".", ".")]), true, 0),
            (archive(&[root, file, (Link, "b", "a"), (Link, "b", "a")]), true, 2),
            (timeless, false, 0),
        ] {
            let outside = tempfile::tempdir().unwrap();
            let root = outside.path().join("root");
            assert_eq!(Unpacker::untrusted(root.clone()).unpack(&tar[..]).is_ok(), is_valid);
            let count = |path: &Path| fs::read_dir(path).map_or(0, Iterator::count);
            assert_eq!((count(outside.path()), count(&root)), (1, names));
        }
    }

    #[test]
    fn a_download_gains_no_privilege() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("program");
        Unpacker::untrusted(path.clone()).unpack(&archive(&[(EntryType::Regular, ".", "")])[..]).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o7777, 0o755);
    }

    #[test]
    fn a_broken_transfer_leaves_the_old_file() {
        let directory = tempfile::tempdir().unwrap();
        let ([new, old], mut packed) = (["new", "old"].map(|name| directory.path().join(name)), Vec::new());
        fs::write(&new, [7; 5000]).and(fs::write(&old, "old")).unwrap();
        pack(vec![(new, ".".into())], &mut packed, |_, _, _| Ok(true)).unwrap();
        assert!(Unpacker::untrusted(old.clone()).unpack(&packed[..2000]).is_err());
        assert_eq!(
            (fs::read(old).unwrap(), fs::read_dir(directory.path()).unwrap().count()),
            (b"old".into(), 2)
        );
    }
}
