//! What `RUN --mount` mounts for one command. Neither its files nor its mount points stay in the root.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use aenv_guest_protocol::build::{Content, Mount, STAGING};
use rustix::mount::{self, MountFlags, UnmountFlags};
use sha2::{Digest, Sha256};

use crate::error::Context;
use crate::os;

/// These two are directories of the disk, outside the root. The caches last from one step to the next.
const STAGED_FILES: &str = "staged";
const CACHES: &str = "caches";
/// A tmpfs, so that no secret reaches the disk.
const IN_MEMORY: &str = "/dev/.secrets";

#[derive(Default)]
pub(super) struct Mounts {
    mounted: Vec<PathBuf>,
    /// The mount points and their parents that were missing, parents first.
    created: Vec<PathBuf>,
}

impl Mounts {
    /// Shows a new directory of `disk` at [`STAGING`], for the host to copy files into.
    pub(super) fn open_staging(&mut self, disk: &Path) -> io::Result<()> {
        let staged = disk.join(STAGED_FILES);
        fs::create_dir_all(&staged)?;
        self.bind(&staged, STAGING.as_ref())
    }

    pub(super) fn add(&mut self, disk: &Path, request: &Mount) -> io::Result<()> {
        let path = Path::new(&request.path);
        let source = match &request.content {
            Content::Staged(name) => Path::new(STAGING).join(name),
            Content::Cache { id, seed, owner, mode } => {
                let cache = disk.join(CACHES).join(hex::encode(Sha256::digest(id)));
                fs::create_dir_all(disk.join(CACHES))?;
                match seed {
                    _ if cache.exists() => {}
                    Some(name) => fs::rename(disk.join(STAGED_FILES).join(name), &cache)?,
                    None => fs::create_dir(&cache).and_then(|()| own(&cache, *owner, *mode))?,
                }
                cache
            }
            Content::Tmpfs { bytes } => {
                let directory = self.new_in_memory()?;
                let size =
                    std::ffi::CString::new(bytes.map_or(String::new(), |bytes| format!("size={bytes}")))?;
                os::mount("tmpfs", &directory.to_string_lossy(), "tmpfs", MountFlags::NOSUID, &size)?;
                directory
            }
            Content::Secret { bytes, owner, mode } => {
                let file = self.new_in_memory()?;
                fs::write(&file, &bytes.0).and_then(|()| own(&file, *owner, *mode))?;
                file
            }
            Content::ScratchCopy if !path.is_file() => return Ok(()),
            Content::ScratchCopy => {
                let file = self.new_in_memory()?;
                fs::copy(path, &file)?;
                file
            }
        };
        self.bind(&source, path)?;
        if request.is_read_only {
            mount::mount_remount(path, MountFlags::BIND | MountFlags::RDONLY, c"")?;
        }
        Ok(())
    }

    pub(super) fn remove_all(&mut self, disk: &Path) -> io::Result<()> {
        for path in self.mounted.drain(..).rev() {
            // The command may have unmounted it.
            let _ = mount::unmount(path, UnmountFlags::DETACH);
        }
        for path in self.created.drain(..).rev() {
            // A parent stays if the command has put something else in it.
            let _ = fs::remove_dir(&path).or_else(|_| fs::remove_file(&path));
        }
        remove_tree(&disk.join(STAGED_FILES))
    }

    fn new_in_memory(&self) -> io::Result<PathBuf> {
        if !Path::new(IN_MEMORY).exists() {
            os::mount("tmpfs", IN_MEMORY, "tmpfs", MountFlags::NOSUID, c"mode=700")?;
        }
        Ok(Path::new(IN_MEMORY).join(self.mounted.len().to_string()))
    }

    fn bind(&mut self, source: &Path, path: &Path) -> io::Result<()> {
        let missing: Vec<_> = path.ancestors().take_while(|path| !path.exists()).collect();
        for new in missing.into_iter().rev() {
            if new == path && !source.is_dir() {
                File::create_new(new).map(drop)
            } else {
                fs::create_dir(new)
            }?;
            self.created.push(new.into());
        }
        mount::mount_bind(source, path).context("a file and a directory cannot be mounted on each other")?;
        self.mounted.push(path.into());
        Ok(())
    }
}

pub(super) fn drop_caches(disk: &Path) -> io::Result<()> {
    remove_tree(&disk.join(CACHES))
}

fn own(path: &Path, (uid, gid): (u32, u32), mode: u32) -> io::Result<()> {
    chown(path, Some(uid), Some(gid)).and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode)))
}

fn remove_tree(path: &Path) -> io::Result<()> {
    if path.exists() { fs::remove_dir_all(path) } else { Ok(()) }
}
