//! A file or a tree as one tar stream, with its modes, times and links. The image may have no `tar` of its own.
//!
//! The first entry is `.`, the thing itself: its name is the receiver's to choose, because the sender may be a guest.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};
use tar::{Archive, Builder, Entry, EntryType, Header};
use tokio_util::io::{ReaderStream, SyncIoBridge};

/// `GET` packs `?path=`. `PUT` unpacks to `?path=`, or to `&name=` within it if that is a directory.
pub const PATH: &str = "/aenv/v1/archive";
const CHUNK: usize = 128 << 10;
const LARGEST_HEADER: u64 = 64 << 10;

/// What to pack for `source`. If that is a link it is followed; the links within it are not.
pub fn resolve(source: &Path) -> io::Result<PathBuf> {
    refuse_special(source).and_then(|()| source.canonicalize()).map_err(|error| at(source, error))
}

fn refuse_special(path: &Path) -> io::Result<()> {
    match path.metadata() {
        Ok(file) if !file.is_file() && !file.is_dir() => Err(io::Error::new(
            ErrorKind::InvalidInput,
            "it is no file or directory: stream it with `aenv exec`",
        )),
        _ => Ok(()),
    }
}

/// Packs `source` as the stream is read. Devices, sockets and pipes are left out.
pub fn stream(source: PathBuf) -> impl Stream<Item = io::Result<Bytes>> {
    let (writer, reader) = tokio::io::duplex(CHUNK);
    let output = io::BufWriter::with_capacity(CHUNK, SyncIoBridge::new(writer));
    let packing = tokio::task::spawn_blocking(move || pack(&source, output));
    let verdict = futures_util::stream::once(async { packing.await?.map(|()| Bytes::new()) });
    ReaderStream::with_capacity(reader, CHUNK).chain(verdict)
}

fn pack(source: &Path, output: impl Write) -> io::Result<()> {
    let (mut builder, mut first_names) = (Builder::new(output), HashMap::new());
    let mut pending = vec![(source.to_owned(), PathBuf::from("."))];
    while let Some((path, name)) = pending.pop() {
        let packed = pack_one(&mut builder, &path, &name, &mut first_names);
        for child in packed.map_err(|error| at(&path, error))? {
            pending.push((path.join(&child), name.join(child)));
        }
    }
    builder.into_inner()?.flush()
}

/// Returns the names of its children.
fn pack_one(
    builder: &mut Builder<impl Write>,
    path: &Path,
    name: &Path,
    first_names: &mut HashMap<(u64, u64), PathBuf>,
) -> io::Result<Vec<std::ffi::OsString>> {
    let (file, mut header) = (path.symlink_metadata()?, Header::new_gnu());
    header.set_metadata(&file);
    if file.is_dir() {
        builder.append_data(&mut header, name, io::empty())?;
        return fs::read_dir(path)?.map(|child| Ok(child?.file_name())).collect();
    } else if file.is_symlink() {
        builder.append_link(&mut header, name, path.read_link()?)?;
    } else if let Some(first) = first_names.get(&(file.dev(), file.ino())) {
        header.set_entry_type(EntryType::Link);
        header.set_size(0);
        builder.append_link(&mut header, name, first)?;
    } else if file.is_file() {
        let mut content = File::open(path)?.take(file.len());
        builder.append_data(&mut header, name, &mut content)?;
        if content.limit() > 0 {
            return Err(io::Error::other(
                "it is shorter than its size says: copy it when nothing changes it",
            ));
        }
        if file.nlink() > 1 {
            first_names.insert((file.dev(), file.ino()), name.into());
        }
    }
    Ok(Vec::new())
}

/// Where a thing called `name` goes when it is copied to `destination`, as with `cp`. With no name, it merges.
pub fn landing(destination: &Path, name: Option<&OsStr>) -> PathBuf {
    if destination.is_dir() { destination.join(name.unwrap_or_default()) } else { destination.into() }
}

/// Writes nothing outside `root`, whatever the archive holds, and replaces a file only with a whole one.
pub struct Unpacker {
    root: PathBuf,
    owner: Option<(u32, u32)>,
    mode_mask: u32,
    /// What this archive has named. Only these may hold, or be linked to by, its later entries.
    /// A directory that was there before has no header, and keeps its mode and owner.
    directories: BTreeMap<PathBuf, Option<Header>>,
    files: HashSet<PathBuf>,
}

impl Unpacker {
    /// For what a guest sent, whose programs must not gain the privileges of whoever copies them.
    pub fn wary(root: PathBuf) -> Self {
        Self { root, owner: None, mode_mask: 0o1777, directories: BTreeMap::new(), files: HashSet::new() }
    }

    pub fn for_owner(root: PathBuf, uid: u32, gid: u32) -> Self {
        Self { owner: Some((uid, gid)), mode_mask: 0o7777, ..Self::wary(root) }
    }

    pub fn unpack(mut self, input: impl Read) -> io::Result<()> {
        // A link to a file is written through, as by `cp`.
        self.root = self.root.canonicalize().ok().filter(|target| target.is_file()).unwrap_or(self.root);
        refuse_special(&self.root).map_err(|error| at(&self.root, error))?;
        let unpacked = self.unpack_entries(input);
        // Last, and children first: a directory's mode may forbid what had to be done in it. After a failure too,
        // since another attempt would leave them as they are.
        let mut made =
            self.directories.iter().rev().filter_map(|(path, header)| Some((path, header.as_ref()?)));
        unpacked.and(made.try_for_each(|(path, header)| self.finish(&File::open(path)?, header)))
    }

    fn unpack_entries(&mut self, input: impl Read) -> io::Result<()> {
        let allowance = Cell::new(LARGEST_HEADER);

        let mut archive = Archive::new(Rationed(input, &allowance));
        for entry in archive.entries()? {
            let mut entry = entry?;
            allowance.set(entry.size().saturating_add(LARGEST_HEADER));
            let path = self.place(&entry.path()?)?;
            self.unpack_one(&mut entry, &path).map_err(|error| at(&path, error))?;
            allowance.set(LARGEST_HEADER);
        }
        // A sender that fails also ends its archive. Only the end of the stream tells.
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
        let partial =
            tempfile::Builder::new().prefix(".aenv-").make_in(path.parent().unwrap_or(path), |partial| {
                match header.entry_type() {
                    // As the root, it would lead the next copy anywhere.
                    EntryType::Symlink if path != self.root => {
                        std::os::unix::fs::symlink(&target, partial)?;
                        let (uid, gid) = self.owner.unzip();
                        std::os::unix::fs::lchown(partial, uid, gid)?;
                        let time = Timespec { tv_sec: header.mtime()?.try_into().unwrap_or(0), tv_nsec: 0 };
                        let times = Timestamps { last_access: time, last_modification: time };
                        Ok(rustix::fs::utimensat(CWD, partial, &times, AtFlags::SYMLINK_NOFOLLOW)?)
                    }
                    EntryType::Link => fs::hard_link(
                        self.files.get(&self.place(&target)?).ok_or(ErrorKind::NotFound)?,
                        partial,
                    ),
                    EntryType::Regular => {
                        let mut file =
                            File::options().write(true).create_new(true).mode(0o600).open(partial)?;
                        let written = fill(&mut file, entry).and_then(|()| self.finish(&file, &header));
                        written.inspect_err(|_| drop(fs::remove_file(partial)))
                    }
                    other => {
                        Err(io::Error::other(format!("an entry of the kind {other:?} cannot be copied")))
                    }
                }
            })?;
        partial.persist(path)?;
        self.files.insert(path.into());
        Ok(())
    }

    fn finish(&self, file: &File, header: &Header) -> io::Result<()> {
        let (uid, gid) = self.owner.unzip();
        std::os::unix::fs::fchown(file, uid, gid)?;
        file.set_modified(
            UNIX_EPOCH.checked_add(Duration::from_secs(header.mtime()?)).unwrap_or(UNIX_EPOCH),
        )?;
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

/// Fails once it has read what it is allowed, because `tar` would gather a name of any length in memory.
struct Rationed<'a, R>(R, &'a Cell<u64>);

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.0.read(buffer)?;
        let left = self.1.get().checked_sub(length as u64);
        self.1.set(
            left.ok_or_else(|| io::Error::other("a header in the archive is over the limit of 64 KiB"))?,
        );
        Ok(length)
    }
}

fn at(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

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
                Unpacker::wary(outside.path().join("root")).unpack(&archive(entries)[..]).is_err(),
                "{entries:?}"
            );
            assert_eq!(
                (fs::read(&victim).unwrap(), victim.metadata().unwrap().nlink()),
                (b"whole".into(), 1)
            );
        }
    }

    #[test]
    fn a_download_gains_no_privilege() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("program");
        Unpacker::wary(path.clone()).unpack(&archive(&[(EntryType::Regular, ".", "")])[..]).unwrap();
        assert_eq!(path.metadata().unwrap().mode() & 0o7777, 0o755);
    }

    #[test]
    fn a_broken_transfer_leaves_the_old_file() {
        let directory = tempfile::tempdir().unwrap();
        let ([new, old], mut packed) = (["new", "old"].map(|name| directory.path().join(name)), Vec::new());
        fs::write(&new, [7; 5000]).and(fs::write(&old, "old")).unwrap();
        pack(&new, &mut packed).unwrap();
        assert!(Unpacker::wary(old.clone()).unpack(&packed[..2000]).is_err());
        assert_eq!(
            (fs::read(old).unwrap(), fs::read_dir(directory.path()).unwrap().count()),
            (b"old".into(), 2)
        );
    }
}
