//! Finds out which files of a tree have changed, and packs only those.

use std::collections::{BTreeMap, HashSet};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::pack::pack;
use super::paths::at;

/// Each path of a tree, with a value that changes whenever that file does. The root is `.`, and the others start with it.
pub type Listing = BTreeMap<String, Stamp>;

/// A file's mode and, unless it is a directory, its size, its `ctime` and its `mtime`. A write just after a copy may leave
/// the first of these times as it is, because the kernel's clock is coarse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stamp(u32, u64, i64, i64);

impl Stamp {
    pub fn is_directory(self) -> bool {
        self.0 & 0o170_000 == 0o040_000
    }
}

/// Follows no link, and leaves out sockets, pipes and devices. A file that goes away meanwhile is no error.
pub fn list(root: &Path) -> io::Result<Listing> {
    let mut listing = Listing::new();
    let mut pending = vec![(root.to_owned(), ".".to_owned())];
    while let Some((path, name)) = pending.pop() {
        let mut visit = || {
            let file = path.symlink_metadata()?;
            if file.is_dir() {
                for child in path.read_dir()? {
                    let child = child?;
                    let not_text =
                        |name| io::Error::other(format!("the name {name:?} is not UTF-8: rename it"));
                    let own_name = child.file_name().into_string().map_err(not_text)?;
                    pending.push((child.path(), format!("{name}/{own_name}")));
                }
                listing.insert(name.clone(), Stamp(file.mode(), 0, 0, 0));
            } else if file.is_file() || file.is_symlink() {
                let times = [(file.ctime(), file.ctime_nsec()), (file.mtime(), file.mtime_nsec())];
                let [ctime, mtime] =
                    times.map(|(seconds, rest)| seconds.wrapping_mul(1_000_000_000).wrapping_add(rest));
                listing.insert(name.clone(), Stamp(file.mode(), file.len(), ctime, mtime));
            }
            io::Result::Ok(())
        };
        match visit() {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(at(&path, error)),
            _ => {}
        }
    }
    Ok(listing)
}

/// Packs the paths of a [`Listing`] that are in `names`, and the directories that lead to them.
pub fn pack_only(root: &Path, names: &[String], output: impl Write) -> io::Result<()> {
    let wanted: HashSet<&Path> = names.iter().flat_map(|name| Path::new(name).ancestors()).collect();
    let sources = vec![(root.to_owned(), PathBuf::from("."))];
    pack(sources, output, |_, path, name| Ok(wanted.contains(name) && path.symlink_metadata().is_ok()))
}
