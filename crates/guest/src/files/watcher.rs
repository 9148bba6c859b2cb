//! Changes in a directory or a tree, from inotify.

use std::collections::HashMap;
use std::io;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::connect::Code;
use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use serde::{Deserialize, Serialize};

use super::entry::Entry;
use crate::account::Accounts;
use crate::changes;
use crate::error::Context;
use crate::mount_namespace::MountNamespace;
use crate::rpc::{Error, Result};

const MAX_PENDING: usize = 16_384;
const CREATE: &str = "EVENT_TYPE_CREATE";
/// A move is a rename of the old name and a creation of the new one.
const KINDS: [(ReadFlags, &str); 6] = [
    (ReadFlags::CREATE, CREATE),
    (ReadFlags::MOVED_TO, CREATE),
    (ReadFlags::MODIFY, "EVENT_TYPE_WRITE"),
    (ReadFlags::ATTRIB, "EVENT_TYPE_CHMOD"),
    (ReadFlags::DELETE, "EVENT_TYPE_REMOVE"),
    (ReadFlags::MOVED_FROM, "EVENT_TYPE_RENAME"),
];
const GONE: ReadFlags = ReadFlags::DELETE.union(ReadFlags::MOVED_FROM);
/// The magic numbers of NFS, SMB, CIFS, SMB2 and FUSE, where another machine's changes go unseen.
const NETWORK_FILESYSTEMS: [i64; 5] = [0x6969, 0x517B, 0xFF53_4D42, 0xFE53_4D42, 0x6573_5546];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Options {
    pub(super) path: String,
    recursive: bool,
    include_entry: bool,
    allow_network_mounts: bool,
}

#[derive(Serialize)]
pub(super) struct Event {
    /// Relative to the watched directory.
    name: String,
    #[serde(rename = "type")]
    kind: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Entry>,
}

pub(super) struct Watcher {
    pub(super) inotify: OwnedFd,
    files: MountNamespace,
    root: PathBuf,
    options: Options,
    /// Each watch descriptor's directory, relative to the root.
    directories: HashMap<i32, PathBuf>,
    pending: Vec<Event>,
    has_missed_events: bool,
}

impl Watcher {
    /// Call this within `files`.
    pub(super) fn new(files: MountNamespace, root: PathBuf, options: Options) -> Result<Self> {
        if !root.metadata().context(root.display())?.is_dir() {
            return Err(Error::invalid(format!("{} is not a directory", root.display())));
        }
        let filesystem = rustix::fs::statfs(&root).context(root.display())?.f_type;
        if NETWORK_FILESYSTEMS.contains(&filesystem) && !options.allow_network_mounts {
            let message = format!("{} is on a network mount: allow those to watch it", root.display());
            return Err(Error::invalid(message));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)
            .context("stop other watches, or raise fs.inotify.max_user_instances")?;
        let mut watcher = Self {
            inotify,
            files,
            root,
            options,
            directories: HashMap::new(),
            pending: Vec::new(),
            has_missed_events: false,
        };
        watcher.watch(PathBuf::new(), false).context("watch less, or raise fs.inotify.max_user_watches")?;
        Ok(watcher)
    }

    /// Returns the events since the last call.
    pub(super) fn take(&mut self) -> Result<Vec<Event>> {
        self.collect();
        if std::mem::take(&mut self.has_missed_events) {
            let message =
                format!("events were missed: watch less, or fetch them before {MAX_PENDING} gather");
            return Err(Error::new(Code::ResourceExhausted, message));
        }
        Ok(std::mem::take(&mut self.pending))
    }

    /// Empties the kernel's queue.
    pub(super) fn collect(&mut self) {
        let collecting = self.files.clone().enter(|| {
            self.read_events();
            io::Result::Ok(())
        });
        self.has_missed_events |= collecting.is_err();
    }

    fn read_events(&mut self) {
        for (descriptor, flags, name) in changes::drain(&self.inotify) {
            self.has_missed_events |= flags.contains(ReadFlags::QUEUE_OVERFLOW);
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&descriptor);
            }
            if let Some((directory, name)) = self.directories.get(&descriptor).zip(name) {
                self.has_missed_events |= self.follow(directory.join(name), flags).is_err();
            }
        }
    }

    fn follow(&mut self, path: PathBuf, flags: ReadFlags) -> io::Result<()> {
        for (_, kind) in KINDS.iter().filter(|(flag, _)| flags.contains(*flag)) {
            self.report(&path, kind, flags);
        }
        if !(self.options.recursive && flags.contains(ReadFlags::ISDIR)) {
            return Ok(());
        }
        if flags.contains(ReadFlags::MOVED_FROM) {
            for (descriptor, _) in self.directories.extract_if(|_, directory| directory.starts_with(&path)) {
                let _ = inotify::remove_watch(&self.inotify, descriptor);
            }
        } else if flags.intersects(ReadFlags::CREATE | ReadFlags::MOVED_TO) {
            self.watch(path, flags.contains(ReadFlags::CREATE))?;
        }
        Ok(())
    }

    /// Watches `top`. If it is new, what it already holds is reported as created, because inotify missed that.
    fn watch(&mut self, top: PathBuf, is_new: bool) -> io::Result<()> {
        let wanted =
            KINDS.iter().map(|(flag, _)| WatchFlags::from_bits_retain(flag.bits())).collect::<WatchFlags>();
        let mut pending = vec![top];
        while let Some(directory) = pending.pop() {
            let full = self.root.join(&directory);
            match inotify::add_watch(&self.inotify, &full, wanted | WatchFlags::ONLYDIR) {
                Err(rustix::io::Errno::NOENT | rustix::io::Errno::NOTDIR) => continue,
                descriptor => self.directories.insert(descriptor?, directory.clone()),
            };
            let children = self.options.recursive.then(|| full.read_dir().ok()).flatten();
            for child in children.into_iter().flatten().flatten() {
                let path = directory.join(child.file_name());
                if is_new {
                    self.report(&path, CREATE, ReadFlags::CREATE);
                }
                pending.extend(child.file_type().is_ok_and(|kind| kind.is_dir()).then_some(path));
            }
        }
        Ok(())
    }

    fn report(&mut self, path: &Path, kind: &'static str, flags: ReadFlags) {
        if self.pending.len() == MAX_PENDING {
            self.has_missed_events = true;
            return;
        }
        let describe = || Entry::of(&self.root.join(path), &Accounts::load()).ok();
        let entry = (self.options.include_entry && !flags.intersects(GONE)).then(describe).flatten();
        self.pending.push(Event { name: path.display().to_string(), kind, entry });
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_tree_is_followed_as_it_grows_and_moves() {
        let outside = tempfile::tempdir().unwrap();
        let root = outside.path().join("root");
        fs::create_dir(&root).unwrap();
        let mut watcher = Watcher::new(
            MountNamespace::default(),
            root.clone(),
            Options { recursive: true, ..Options::default() },
        )
        .unwrap();
        let mut after = |change: io::Result<()>| {
            change.unwrap();
            let describe = |event: Event| format!("{} {}", &event.kind["EVENT_TYPE_".len()..], event.name);
            watcher.take().unwrap().into_iter().map(describe).collect::<Vec<_>>()
        };
        assert_eq!(after(fs::create_dir_all(root.join("a/b"))), ["CREATE a", "CREATE a/b"]);
        assert_eq!(after(fs::rename(root.join("a"), root.join("c"))), ["RENAME a", "CREATE c"]);
        assert_eq!(after(fs::write(root.join("c/b/f"), "x")), ["CREATE c/b/f", "WRITE c/b/f"]);
        assert_eq!(after(fs::rename(root.join("c"), outside.path().join("c"))), ["RENAME c"]);
        assert!(after(fs::remove_dir_all(outside.path().join("c"))).is_empty());
    }
}
