//! Copies tars into and out of the container, with the meaning that `docker cp` expects.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::UNIX_EPOCH;

use aenv_guest_protocol::archive::{self, Chunks, Output, set_times};
use aenv_guest_protocol::container::{PathStat, Unpack};
use flate2::bufread::MultiGzDecoder;
use rustix::fs::{CWD, FileType, Mode};
use tar::{Archive, Builder, Entry, EntryType, Header};
use tokio_util::io::{StreamReader, SyncIoBridge};

use crate::account::Accounts;
use crate::error::{Context, invalid};
use crate::mount_namespace::MountNamespace;
use crate::os::children;

/// A path that ends in `/` or `/.` follows a last link, and the second stands for the directory's content.
fn locate(path: &str) -> (PathBuf, String) {
    let full = format!("/{}", path.trim_start_matches('/'));
    let name = full.trim_end_matches('/').rsplit('/').next().filter(|name| !name.is_empty());
    (PathBuf::from(&full), name.unwrap_or("/").into())
}

pub(super) fn stat(path: &str) -> io::Result<PathStat> {
    let (path, name) = locate(path);
    let file = path.symlink_metadata()?;
    let dangling = |_| path.read_link().map(|target| path.with_file_name(target));
    let target = file.is_symlink().then(|| path.canonicalize().or_else(dangling)).transpose()?;
    Ok(PathStat {
        name,
        size: file.len(),
        mode: file.mode(),
        modified: file.modified()?.duration_since(UNIX_EPOCH).unwrap_or_default(),
        target: target.unwrap_or_default().to_string_lossy().into(),
    })
}

pub(super) fn pack(files: MountNamespace, path: &str) -> io::Result<Chunks> {
    let (path, name) = locate(path);
    files.enter(|| path.symlink_metadata())?;
    let sources = vec![(path, if name == "/" { ".".into() } else { name.into() })];
    Ok(archive::piped(move |tar| files.enter(|| archive::pack(sources, tar, add_name))))
}

fn add_name(builder: &mut Builder<Output>, path: &Path, name: &Path) -> io::Result<bool> {
    if path.parent().is_some_and(crate::export::is_mounted) && !path.starts_with("/dev/shm") {
        return Ok(false);
    }
    // Docker's clients need a leading `./`, and expect a slash after a directory. The `tar` crate drops both.
    let slash: &[u8] = if path.symlink_metadata()?.is_dir() { b"/" } else { b"" };
    if name.starts_with(".") || !slash.is_empty() {
        builder.append_pax_extensions([("path", &[name.as_os_str().as_bytes(), slash].concat()[..])])?;
    }
    Ok(true)
}

pub(super) async fn unpack(files: MountNamespace, tar: Chunks, request: Unpack) -> io::Result<()> {
    let Unpack { path, owner, may_change_type } = request;
    let root = locate(&path).0;
    if !files.enter(|| root.metadata())?.is_dir() {
        return Err(invalid("extraction point is not a directory".into()));
    }
    let find = |user: String| {
        files
            .enter(|| Accounts::load().find(&user).ok_or_else(|| invalid(format!("there is no user {user}"))))
    };
    let owner = owner.map(find).transpose()?.map(|account| account.ids());
    Extractor { root, owner, may_change_type, is_volume: false }.run(&files, tar).await
}

/// The archive comes from the container's owner, so it may write anywhere in the container, even through links.
pub(super) struct Extractor {
    pub(super) root: PathBuf,
    pub(super) owner: Option<(u32, u32)>,
    pub(super) may_change_type: bool,
    /// If so, the root is made, and may take attributes. Files keep their inodes, since one may be mounted or open.
    pub(super) is_volume: bool,
}

impl Extractor {
    pub(super) async fn run(self, files: &MountNamespace, tar: Chunks) -> io::Result<()> {
        let mut input = BufReader::with_capacity(128 << 10, SyncIoBridge::new(StreamReader::new(tar)));
        files
            .blocking(move || match input.fill_buf()? {
                [0x1F, 0x8B, ..] => self.extract(MultiGzDecoder::new(input)),
                _ => self.extract(input),
            })
            .await
    }

    fn extract(&self, input: impl Read) -> io::Result<()> {
        let malformed =
            |error| invalid(format!("the archive is no tar, plain or with gzip, or is cut short: {error}"));
        let mut directories = Vec::new();
        for entry in Archive::new(input).entries()? {
            let mut entry = entry.map_err(malformed)?;
            let path = self.place(&entry.path()?)?;
            if entry.header().entry_type().is_pax_global_extensions()
                || (path == self.root && !self.is_volume)
            {
                continue;
            }
            self.create(&mut entry, &path).context(entry.path()?.display())?;
            if entry.header().entry_type().is_dir() {
                directories.push((path, entry.header().clone()));
            }
        }
        // Filling a directory has changed its time.
        directories.iter().try_for_each(|(path, header)| set_times(path, header))
    }

    fn place(&self, name: &Path) -> io::Result<PathBuf> {
        let mut path = self.root.clone();
        for part in name.components() {
            match part {
                Component::Normal(part) => path.push(part),
                Component::ParentDir if path == self.root => {
                    return Err(invalid(format!("{name:?} is outside of the directory")));
                }
                Component::ParentDir => drop(path.pop()),
                _ => {}
            }
        }
        Ok(path)
    }

    fn create(&self, entry: &mut Entry<'_, impl Read>, path: &Path) -> io::Result<()> {
        let header = entry.header().clone();
        let kind = header.entry_type();
        // A relay sends a directory again only because it leads to a change.
        if self.is_volume && kind.is_dir() && !path.is_symlink() && children(path).next().is_some() {
            return Ok(());
        }
        let target = entry.link_name()?.unwrap_or_default().into_owned();
        path.parent().into_iter().try_for_each(fs::create_dir_all)?;
        self.make_way(path, kind)?;
        match kind {
            EntryType::Directory => fs::create_dir_all(path)?,
            EntryType::Symlink => symlink(target, path)?,
            EntryType::Link => return fs::hard_link(self.place(&target)?, path),
            EntryType::Fifo | EntryType::Char | EntryType::Block => make_node(path, &header)?,
            _ => {
                let mut file =
                    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
                if io::copy(entry, &mut file)? < entry.size() {
                    return Err(invalid("the archive is cut short".into()));
                }
            }
        }
        let id = |number: io::Result<u64>| number.ok().and_then(|number| number.try_into().ok()).unwrap_or(0);
        let (uid, gid) = self.owner.unwrap_or((id(header.uid()), id(header.gid())));
        lchown(path, Some(uid), Some(gid))?;
        if !kind.is_symlink() {
            fs::set_permissions(path, PermissionsExt::from_mode(header.mode()?))?;
        }
        set_times(path, &header)
    }

    fn make_way(&self, path: &Path, kind: EntryType) -> io::Result<()> {
        let Ok(old) = path.symlink_metadata() else { return Ok(()) };
        match (old.is_dir(), kind.is_dir()) {
            (true, true) => Ok(()),
            (true, false) if !self.may_change_type => {
                Err(invalid("cannot overwrite directory with non-directory".into()))
            }
            (false, true) if !self.may_change_type => {
                Err(invalid("cannot overwrite non-directory with directory".into()))
            }
            (true, false) => fs::remove_dir_all(path),
            _ if self.is_volume && old.is_file() && kind.is_file() => Ok(()),
            _ => match fs::remove_file(path) {
                // It is a mount point, such as /etc/hosts, and can only be written through.
                Err(error) if error.kind() == ErrorKind::ResourceBusy && kind.is_file() => Ok(()),
                outcome => outcome,
            },
        }
    }
}

fn make_node(path: &Path, header: &Header) -> io::Result<()> {
    let number = || {
        io::Result::Ok(rustix::fs::makedev(
            header.device_major()?.unwrap_or(0),
            header.device_minor()?.unwrap_or(0),
        ))
    };
    let (kind, device) = match header.entry_type() {
        EntryType::Char => (FileType::CharacterDevice, number()?),
        EntryType::Block => (FileType::BlockDevice, number()?),
        _ => (FileType::Fifo, 0),
    };
    Ok(rustix::fs::mknodat(CWD, path, kind, Mode::empty(), device)?)
}
