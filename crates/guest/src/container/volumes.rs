//! A container's volumes: directories on the disk, outside the root. The copy of a bind mount is one too.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use aenv_guest_protocol::archive::{self, Chunks};
use aenv_guest_protocol::container::Volume;

use super::archive::Extractor;
use crate::additions::copy_into;
use crate::os::children;
use crate::overlay::copy_attributes;

/// Stored disks hold this directory, so its name and its layout must not change.
const CONTAINERS: &str = "containers-1";

pub(super) fn container_directory(disk: &Path, key: &str) -> PathBuf {
    disk.join(CONTAINERS).join(key)
}

pub(super) fn directory(disk: &Path, Volume { key, name }: &Volume) -> PathBuf {
    container_directory(disk, key).join("volumes").join(name)
}

pub(super) fn remove_all(disk: &Path) -> io::Result<()> {
    children(disk.join(CONTAINERS)).try_for_each(fs::remove_dir_all)
}

/// An image that is a snapshot of a container's sandbox has that container's disk.
pub(super) fn forget_other_containers(disk: &Path, key: &str) {
    children(disk.join(CONTAINERS))
        .filter(|other| !other.ends_with(key))
        .for_each(|other| drop(fs::remove_dir_all(other)));
}

/// As in Docker, a volume that is empty gets the content and the attributes of the directory `seed`.
pub(super) fn create(volume: &Path, seed: Option<&Path>) -> io::Result<()> {
    fs::create_dir_all(volume)?;
    match seed.filter(|seed| seed.is_dir() && children(volume).next().is_none()) {
        Some(seed) => copy_attributes(seed, volume).and_then(|()| copy_into(seed, volume)),
        None => Ok(()),
    }
}

pub(super) fn pack(volume: PathBuf, paths: Option<Vec<String>>) -> Chunks {
    match paths {
        Some(paths) => archive::piped(move |output| archive::pack_only(&volume, &paths, output)),
        None => archive::stream(volume),
    }
}

pub(super) async fn unpack(tar: Chunks, volume: PathBuf) -> io::Result<()> {
    Extractor { root: volume, owner: None, may_change_type: true, is_volume: true }.run(tar).await
}

pub(super) fn remove(volume: &Path, paths: Option<Vec<String>>) -> io::Result<()> {
    let named = |paths: Vec<String>| paths.iter().map(|name| volume.join(name)).collect();
    for path in paths.map_or_else(|| Vec::from_iter(children(volume)), named) {
        match fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)) {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}
