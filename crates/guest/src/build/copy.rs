//! The target's side of `COPY`: merges a tar into the root.
//!
//! Unlike a download, this trusts the archive: its author can already run any command in this VM.

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Read};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use aenv_guest_protocol::archive::set_times;
use aenv_guest_protocol::build::{Copy, Target};
use rustix::fs::{CWD, FileType, Mode, XattrFlags};
use tar::{Archive, Entry, EntryType, Header};

use crate::account::Accounts;
use crate::error::{Context, invalid};
use crate::os::create_directories;

pub(super) fn unpack(request: &Copy, input: impl Read) -> io::Result<()> {
    let owner = request.target.owner.as_deref().map(find_owner).transpose()?;
    let mut merger = Merger { target: &request.target, owner, placed: HashMap::new(), alone: None };
    let mut archive = Archive::new(input);
    for entry in archive.entries().context("read the archive")? {
        let mut entry = entry.context("read the archive")?;
        let name = normalize(&entry.path()?)?;
        let kind = entry.header().entry_type();
        if kind.is_pax_global_extensions() {
            continue;
        }
        let relative = request.select.as_ref().map_or(&*name, |pattern| below(pattern, &name, kind.is_dir()));
        if let Some(path) = merger.place(&name, relative, kind.is_dir())? {
            merger.write(&mut entry, &path).context(path.display())?;
        }
    }
    // A sender that fails still ends its archive properly, so read on to see whether the stream ends in an error.
    io::copy(&mut archive.into_inner(), &mut io::sink()).map(drop)
}

/// As in Docker, a single number is both the user ID and the group ID.
fn find_owner(owner: &str) -> io::Result<(u32, u32)> {
    let account = || Accounts::load().find(owner).map(|account| account.ids());
    let unknown = || invalid(format!("there is no user or group {owner:?}: add it first, or use numbers"));
    owner.parse().ok().map(|number| (number, number)).or_else(account).ok_or_else(unknown)
}

fn normalize(name: &Path) -> io::Result<PathBuf> {
    let keep = |part| match part {
        Component::Normal(part) => Some(Ok(part)),
        Component::ParentDir => {
            Some(Err(invalid(format!("the archive's {name:?} leaves it: remove the `..`"))))
        }
        _ => None,
    };
    name.components().filter_map(keep).collect()
}

/// Strips from `name` the leading components that it shares with `pattern`. A file keeps at least its own name.
fn below<'a>(pattern: &str, name: &'a Path, is_directory: bool) -> &'a Path {
    let mut literal = Vec::new();
    for part in pattern.split('/').filter(|part| !["", "."].contains(part)) {
        if part == ".." { _ = literal.pop() } else { literal.push(part) }
    }
    let mut parts = name.iter();
    let shared = literal.iter().zip(name).take_while(|(wanted, part)| *part == **wanted).count();
    parts.by_ref().take(shared.min(name.iter().count().saturating_sub(usize::from(!is_directory)))).count();
    parts.as_path()
}

struct Merger<'a> {
    target: &'a Target,
    owner: Option<(u32, u32)>,
    /// Where each of the archive's files went, for its hard links.
    placed: HashMap<PathBuf, PathBuf>,
    /// Set while a single file has been written to the target path itself. If more follow, it moves to this name.
    alone: Option<PathBuf>,
}

impl Merger<'_> {
    /// Creates an entry's parents and returns its path, or `None` for the target directory, which stays as it is.
    fn place(&mut self, name: &Path, relative: &Path, is_directory: bool) -> io::Result<Option<PathBuf>> {
        let root = Path::new(&self.target.path);
        if let Some(first) = self.alone.take() {
            let aside = root.with_file_name(".aenv-copy");
            fs::rename(root, &aside)?;
            self.make_directories(root)?;
            fs::rename(&aside, root.join(&first))?;
            self.placed.values_mut().for_each(|path| *path = root.join(&first));
        }
        let may_be_file = !self.target.path.ends_with('/') && !root.is_dir();
        let path = if may_be_file && !is_directory && relative.iter().count() == 1 {
            self.alone = Some(relative.into());
            root.into()
        } else if relative.as_os_str().is_empty() {
            return self.make_directories(root).map(|()| None);
        } else {
            root.join(relative)
        };
        path.parent().map_or(Ok(()), |parent| self.make_directories(parent))?;
        if !is_directory {
            self.placed.insert(name.into(), path.clone());
        }
        Ok(Some(path))
    }

    fn make_directories(&self, path: &Path) -> io::Result<()> {
        create_directories(path, self.owner.unwrap_or_default())
    }

    fn write(&self, entry: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
        let header = entry.header().clone();
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let kind = header.entry_type();
        match path.symlink_metadata() {
            // Keep a link to a directory, such as /lib to /usr/lib.
            Ok(old) if kind.is_dir() && old.is_symlink() && path.is_dir() => return Ok(()),
            Ok(old) if kind.is_dir() && old.is_dir() => return self.own(path, &header),
            Ok(old) if old.is_dir() => {
                return Err(invalid("a directory is in the way: remove it first".into()));
            }
            Ok(_) => fs::remove_file(path)?,
            Err(_) => {}
        }
        let xattrs = xattrs(entry)?;
        let node = |kind| {
            let number = |half: io::Result<Option<u32>>| half.ok().flatten().unwrap_or(0);
            let device = rustix::fs::makedev(number(header.device_major()), number(header.device_minor()));
            rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)
        };
        match kind {
            EntryType::Directory => fs::create_dir(path)?,
            EntryType::Symlink => std::os::unix::fs::symlink(link, path)?,
            EntryType::Link => {
                return fs::hard_link(self.placed.get(&normalize(&link)?).ok_or(ErrorKind::NotFound)?, path);
            }
            EntryType::Fifo => node(FileType::Fifo)?,
            EntryType::Char => node(FileType::CharacterDevice)?,
            EntryType::Block => node(FileType::BlockDevice)?,
            _ if io::copy(entry, &mut File::create_new(path)?)? == entry.size() => {}
            _ => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the archive breaks off")),
        }
        // The owner comes first, because changing it clears the set-ID bits and capabilities.
        self.own(path, &header)?;
        for (name, value) in xattrs {
            // An archive from another system may have attributes that Linux does not support.
            let _ = rustix::fs::lsetxattr(path, name, &value, XattrFlags::empty());
        }
        set_times(path, &header)
    }

    /// Sets the owner and mode, but only if they differ, because /proc refuses any change.
    fn own(&self, path: &Path, header: &Header) -> io::Result<()> {
        let number =
            |field: io::Result<u64>| field.ok().and_then(|number| number.try_into().ok()).unwrap_or(0);
        let (uid, gid) = self.owner.unwrap_or_else(|| (number(header.uid()), number(header.gid())));
        let old = path.symlink_metadata()?;
        let mode = match &self.target.mode {
            Some(mode) => {
                mode.apply(header.mode()?, old.is_dir()).map_err(|error| invalid(error.to_string()))?
            }
            None => header.mode()? & 0o7777,
        };
        if (old.uid(), old.gid()) != (uid, gid) {
            std::os::unix::fs::lchown(path, Some(uid), Some(gid))?;
        }
        if !old.is_symlink() && old.mode() & 0o7777 != mode {
            fs::set_permissions(path, Permissions::from_mode(mode))?;
        }
        Ok(())
    }
}

fn xattrs(entry: &mut Entry<'_, impl Read>) -> io::Result<Vec<(Vec<u8>, Vec<u8>)>> {
    let records: Vec<_> = entry.pax_extensions()?.into_iter().flatten().flatten().collect();
    if records.iter().any(|record| record.key_bytes().starts_with(b"GNU.sparse.")) {
        return Err(invalid("it is a sparse entry in PAX's form: make the archive with --format=gnu".into()));
    }
    let xattr = |record: tar::PaxExtension<'_>| {
        Some((record.key_bytes().strip_prefix(b"SCHILY.xattr.")?.into(), record.value_bytes().into()))
    };
    Ok(records.into_iter().filter_map(xattr).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The files that are there after `names`, of which directories end with a slash, are copied to `target`.
    fn copied(select: Option<&str>, names: &[&str], target: &str) -> Vec<String> {
        let (mut builder, root) = (tar::Builder::new(Vec::new()), tempfile::tempdir().unwrap());
        for name in names {
            let mut header = Header::new_gnu();
            header.set_entry_type(if name.ends_with('/') {
                EntryType::Directory
            } else {
                EntryType::Regular
            });
            header.set_mode(0o755);
            header.set_size(0);
            builder.append_data(&mut header, name, io::empty()).unwrap();
        }
        fs::create_dir(root.path().join("old")).unwrap();
        let (prefix, own) = (format!("{}/", root.path().display()), root.path().metadata().unwrap());
        let owner = Some(format!("{}:{}", own.uid(), own.gid()));
        let target = Target { path: format!("{prefix}{target}"), owner, mode: None };
        unpack(&Copy { target, select: select.map(Into::into) }, &builder.into_inner().unwrap()[..]).unwrap();
        let files = glob::glob(&format!("{prefix}**/*")).unwrap().flatten().filter(|path| path.is_file());
        files.map(|path| path.display().to_string().replace(&prefix, "")).collect()
    }

    #[test]
    fn a_single_file_takes_the_targets_name_unless_that_is_a_directory() {
        assert_eq!(copied(None, &["a"], "new/b"), ["new/b"]);
        assert_eq!(copied(None, &["a"], "new/"), ["new/a"]);
        assert_eq!(copied(None, &["a"], "old"), ["old/a"]);
        assert_eq!(copied(None, &["./", "a"], "new"), ["new/a"]);
        assert_eq!(copied(None, &["a", "b"], "new"), ["new/a", "new/b"]);
    }

    #[test]
    fn a_part_of_a_context_loses_the_patterns_plain_start() {
        assert_eq!(copied(Some("./src/[id].js"), &["src/[id].js"], "b"), ["b"]);
        assert_eq!(copied(Some("x/../src/"), &["src/", "src/a"], "new"), ["new/a"]);
        assert_eq!(copied(Some("src/**/*.py"), &["src/deep/b.py"], "new"), ["new/deep/b.py"]);
        assert_eq!(copied(Some("."), &["./", "src/", "src/a"], "old"), ["old/src/a"]);
    }
}
