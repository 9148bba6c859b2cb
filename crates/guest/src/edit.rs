//! Makes the changes that the host has chosen from another snapshot. This runs in a VM in which no other process has
//! run, so nothing changes a path between its check and its use.

use std::ffi::OsStr;
use std::fs::{self, File, Permissions};
use std::io::{self, BufRead, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};

use aenv_guest_protocol::inspect::{Edit, Edited, Entry};
use rustix::fs::{AtFlags, CWD, Timespec, Timestamps};

use crate::error::Context;

/// See [`aenv_guest_protocol::inspect::EDIT_PATH`]. `layers` show the images that were added over the root.
pub(crate) fn apply(root: &Path, layers: &[PathBuf], mut request: impl BufRead) -> io::Result<Vec<Edited>> {
    let mut line = Vec::new();
    request.read_until(b'\n', &mut line)?;
    let apply_one = |Edit { path, entry }| {
        let path = Path::new(OsStr::from_bytes(&path.0));
        let mut content = request.by_ref().take(entry.as_ref().map_or(0, Entry::length));
        let has_it =
            |layer: &PathBuf| reach(layer, path, false).and_then(|path| path.symlink_metadata()).is_ok();
        let edited = match layers.iter().any(has_it) {
            true => Ok(Edited::InLayer),
            false => reach(root, path, entry.is_some())
                .and_then(|path| edit(&path, entry, &mut content))
                .map(|()| Edited::Done),
        };
        io::copy(&mut content, &mut io::sink())?;
        match edited.as_ref().map_err(io::Error::kind) {
            _ if content.limit() > 0 => Err(ErrorKind::UnexpectedEof.into()),
            Err(ErrorKind::NotADirectory | ErrorKind::DirectoryNotEmpty | ErrorKind::ResourceBusy) => {
                Ok(Edited::Blocked)
            }
            Err(ErrorKind::StorageFull) => Ok(Edited::NoRoom),
            _ => edited.context(path.display()),
        }
    };
    serde_json::from_slice::<Vec<Edit>>(&line)?.into_iter().map(apply_one).collect()
}

/// Fails unless all of the path's parents are real directories. With `may_create`, one that is missing is made.
fn reach(root: &Path, path: &Path, may_create: bool) -> io::Result<PathBuf> {
    let mut reached = root.to_owned();
    let mut owner = (0, 0);
    for part in path.components().filter(|part| *part != Component::RootDir) {
        match (part, reached.symlink_metadata()) {
            (Component::Normal(_), Ok(parent)) if parent.is_dir() => owner = (parent.uid(), parent.gid()),
            (Component::Normal(_), Err(error)) if error.kind() == ErrorKind::NotFound => {
                if may_create {
                    fs::create_dir(&reached)?;
                    lchown(&reached, Some(owner.0), Some(owner.1))?;
                }
            }
            (Component::Normal(_), Err(error)) => return Err(error),
            _ => return Err(ErrorKind::NotADirectory.into()),
        }
        reached.push(part);
    }
    Ok(reached)
}

fn edit(path: &Path, entry: Option<Entry>, content: &mut impl Read) -> io::Result<()> {
    let is_to_be_directory = entry.as_ref().is_some_and(|entry| entry.file_type() == libc::S_IFDIR);
    match path.symlink_metadata() {
        Ok(old) if old.is_dir() && is_to_be_directory => {}
        Ok(old) if old.is_dir() => fs::remove_dir(path)?,
        Ok(_) => fs::remove_file(path)?,
        Err(error) if error.kind() == ErrorKind::NotFound => {}
        Err(error) => return Err(error),
    }
    let Some(Entry { mode, owner: (user, group), modified: (tv_sec, tv_nsec), target, .. }) = entry else {
        return Ok(());
    };
    match &target {
        Some(target) => symlink(OsStr::from_bytes(&target.0), path)?,
        None if is_to_be_directory => fs::create_dir_all(path)?,
        None => {
            _ = io::copy(content, &mut File::create_new(path)?)
                .inspect_err(|_| drop(fs::remove_file(path)))?
        }
    }
    lchown(path, Some(user), Some(group))?;
    if target.is_none() {
        // A set-ID program would give root to the rollout's code, whichever user the tests run it as.
        let mode = if is_to_be_directory { mode } else { mode & !0o6000 };
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    let time = Timespec { tv_sec, tv_nsec };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}

#[cfg(test)]
mod tests {
    use aenv_guest_protocol::process::Blob;

    use super::*;

    #[test]
    fn nothing_is_written_or_deleted_through_a_link() {
        let directory = tempfile::tempdir().unwrap();
        let [root, outside] = ["root", "outside"].map(|name| directory.path().join(name));
        fs::create_dir_all(root.join("full/kept")).and(fs::create_dir(&outside)).unwrap();
        fs::write(outside.join("victim"), "whole").unwrap();
        symlink(&outside, root.join("up")).and(symlink(outside.join("victim"), root.join("link"))).unwrap();
        let own = root.metadata().unwrap();
        let file = Entry {
            name: Blob("".into()),
            mode: libc::S_IFREG | 0o6750,
            owner: (own.uid(), own.gid()),
            size: 1,
            modified: (5, 0),
            target: None,
            attributes: None,
            is_written: true,
        };
        let edits = [
            ("/up/victim", true),
            ("/up/victim", false),
            ("/../outside/victim", true),
            ("/full", false),
            ("/link", true),
            ("/new/file", true),
            ("/victim", true),
        ];
        let edits = edits
            .map(|(path, is_file)| Edit { path: Blob(path.into()), entry: is_file.then(|| file.clone()) });
        let request = serde_json::to_string(&edits).unwrap() + "\nabcde";

        let edited = apply(&root, &[outside.join(".")], request.as_bytes()).unwrap();
        assert_eq!(
            edited,
            [[Edited::Blocked; 4].as_slice(), &[Edited::Done; 2], &[Edited::InLayer]].concat()
        );
        assert_eq!(root.join("link").metadata().unwrap().mode() & 0o7777, 0o750);
        let read = [outside.join("victim"), root.join("link"), root.join("new/file")].map(fs::read_to_string);
        assert_eq!(read.map(Result::unwrap), ["whole", "c", "d"]);
        assert!(apply(&root, &[], &request.as_bytes()[..request.len() - 1]).is_err());
    }
}
