//! Creates and mounts overlay filesystems.

use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use rustix::fs::{CWD, FileType, XattrFlags};
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

use crate::error::Context;
use crate::xattr;

pub(crate) const DISK: &str = "/disk";
pub(crate) const UPPER: &str = "/disk/upper";
pub(crate) const EMPTY: &str = "/empty";

/// Creates a detached overlay of `lowers`, lowest first. `writable` gives its upper and work directories.
pub(crate) fn make(lowers: &[String], writable: Option<(&str, &str)>) -> io::Result<OwnedFd> {
    let overlay = mount::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let layers = lowers.iter().rev().map(|lower| ("lowerdir+", lower.as_str()));
    // With three of these off the root behaves as under Docker's overlay2, and a disk does not depend on its lower
    // layers. Docker's layers share one filesystem and ours do not, so only `xino` gives all files the same device.
    let features = [("index", "off"), ("metacopy", "off"), ("redirect_dir", "off"), ("xino", "on")];
    let upper = writable.into_iter().flat_map(|(upper, work)| [("upperdir", upper), ("workdir", work)]);
    writable.into_iter().try_for_each(|(_, work)| fs::create_dir_all(work))?;
    for (key, value) in layers.chain(features).chain([("source", "overlay")]).chain(upper) {
        mount::fsconfig_set_string(&overlay, key, value).context(format!("{key} (it needs Linux 6.8)"))?;
    }
    mount::fsconfig_create(&overlay).context("mount an overlay")?;
    Ok(mount::fsmount(&overlay, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

/// Makes the mount point if it is missing. The root of `tree` may be a file.
pub(crate) fn attach(tree: &OwnedFd, place: impl AsRef<Path>) -> io::Result<()> {
    let place = place.as_ref();
    if FileType::from_raw_mode(rustix::fs::fstat(tree)?.st_mode).is_dir() {
        fs::create_dir_all(place)?;
    } else if !place.exists() {
        place.parent().into_iter().try_for_each(fs::create_dir_all)?;
        fs::File::create(place)?;
    }
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(tree, "", CWD, place, flags)?)
}

/// A detached copy of the mount at `path`, with that path as its root.
pub(crate) fn clone(path: impl AsRef<Path>) -> io::Result<OwnedFd> {
    Ok(mount::open_tree(
        CWD,
        path.as_ref(),
        OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC,
    )?)
}

/// Creates `upper` with the attributes of `model`, which the overlay's root then shows. Returns whether it is new.
pub(crate) fn ensure_upper(upper: &str, model: &str) -> io::Result<bool> {
    let is_missing = !Path::new(upper).exists();
    if is_missing {
        fs::create_dir(upper)?;
        copy_attributes(model.as_ref(), upper.as_ref())?;
    }
    Ok(is_missing)
}

pub(crate) fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.metadata()?;
    std::os::unix::fs::chown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    fs::set_permissions(to, metadata.permissions())?;
    for (name, value) in xattr::without_overlay(from) {
        rustix::fs::setxattr(to, name, &value, XattrFlags::empty())?;
    }
    Ok(())
}
