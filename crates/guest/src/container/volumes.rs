//! What containers have on the disk, outside the root. A volume is a directory there, as is the copy of a bind mount.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use aenv_guest_protocol::archive::{self, Chunks};
use aenv_guest_protocol::container::{Spec, Volume};
use aenv_sync::blocking;

use super::archive::Extractor;
use crate::additions::copy_into;
use crate::mount_namespace::{MountNamespace, on_own_thread};
use crate::os::children;
use crate::overlay::{self, copy_attributes};

/// Stored disks hold this directory, so its name and its layout must not change.
const CONTAINERS: &str = "containers-1";
const SPEC: &str = "spec";

pub(super) fn container_directory(disk: &Path, key: &str) -> PathBuf {
    disk.join(CONTAINERS).join(key)
}

pub(super) fn directory(disk: &Path, Volume { key, name }: &Volume) -> PathBuf {
    container_directory(disk, key).join("volumes").join(name)
}

/// Where the changes to an image that services have mounted are.
pub(super) fn image_directory(disk: &Path, image: &str) -> PathBuf {
    container_directory(disk, Volume::SHARED).join("images").join(image)
}

/// A diff and a start from the disk alone learn of a service this way.
pub(super) fn store_spec(disk: &Path, spec: &Spec) -> io::Result<()> {
    let directory = container_directory(disk, &spec.key);
    if directory.join(SPEC).exists() {
        return Ok(());
    }
    fs::create_dir_all(&directory)?;
    fs::write(directory.join("spec.new"), serde_json::to_vec(spec)?)?;
    fs::rename(directory.join("spec.new"), directory.join(SPEC))
}

/// Oldest first.
pub(super) fn stored_specs(disk: &Path) -> io::Result<Vec<Spec>> {
    let files = children(disk.join(CONTAINERS)).map(|directory| directory.join(SPEC));
    let mut files =
        Vec::from_iter(files.filter_map(|file| Some((file.metadata().ok()?.modified().ok()?, file))));
    files.sort();
    files.iter().map(|(_, file)| Ok(serde_json::from_slice(&fs::read(file)?)?)).collect()
}

/// Deletes all that is a container's. The files of the service `key`, if one is given, become the disk's only ones.
pub(super) fn remove_all(disk: &Path, key: Option<String>) -> io::Result<()> {
    if let Some(key) = key {
        let is_kept =
            |path: &PathBuf| [CONTAINERS, "work", "lost+found"].iter().any(|name| path.ends_with(name));
        children(disk).filter(|path| !is_kept(path)).try_for_each(fs::remove_dir_all)?;
        match fs::rename(container_directory(disk, &key).join("upper"), disk.join("upper")) {
            // It has never started.
            Err(error) if error.kind() == ErrorKind::NotFound => fs::create_dir(disk.join("upper"))?,
            outcome => outcome?,
        }
    }
    children(disk.join(CONTAINERS)).try_for_each(fs::remove_dir_all)
}

/// An image that is a snapshot of a container's sandbox has that container's disk.
pub(super) fn forget_other_containers(disk: &Path, key: &str) {
    children(disk.join(CONTAINERS))
        .filter(|other| !other.ends_with(key) && !other.ends_with(Volume::SHARED))
        .for_each(|other| drop(fs::remove_dir_all(other)));
}

/// As in Docker, a volume that is empty gets the content and the attributes of the directory that it is to hide.
pub(super) fn seed(volume: &OwnedFd, from: &Path) -> io::Result<()> {
    if !from.is_dir() {
        return Ok(());
    }
    // No path leads to the volume from a service's root.
    on_own_thread(|| {
        rustix::process::fchdir(volume)?;
        let volume = Path::new(".");
        match children(volume).next() {
            None => copy_attributes(from, volume).and_then(|()| copy_into(from, volume)),
            Some(_) => Ok(()),
        }
    })
}

/// Makes a volume the root of a namespace, and returns its path there. A service that runs could otherwise swap a
/// directory for a link into another service's files.
fn confined(volume: PathBuf) -> io::Result<(MountNamespace, PathBuf)> {
    match volume.is_dir() {
        true => Ok((MountNamespace::with_root(&overlay::clone(volume)?)?, "/".into())),
        false => Ok((MountNamespace::default(), volume)),
    }
}

pub(super) fn pack(volume: PathBuf, paths: Option<Vec<String>>) -> Chunks {
    archive::piped(move |output| {
        let (namespace, root) = confined(volume)?;
        namespace.enter(|| match paths {
            Some(paths) => archive::pack_only(&root, &paths, output),
            None => archive::pack_as(None, vec![(root, ".".into())], output),
        })
    })
}

pub(super) async fn unpack(tar: Chunks, volume: PathBuf) -> io::Result<()> {
    let (namespace, root) = blocking(|| confined(volume)).await?;
    Extractor { root, owner: None, may_change_type: true, is_volume: true }.run(&namespace, tar).await
}

pub(super) fn remove(volume: PathBuf, paths: Option<Vec<String>>) -> io::Result<()> {
    let (namespace, root) = confined(volume)?;
    let named = |paths: Vec<String>| paths.iter().map(|name| root.join(name)).collect();
    namespace.enter(|| {
        for path in paths.map_or_else(|| Vec::from_iter(children(&root)), named) {
            match fs::remove_file(&path).or_else(|_| fs::remove_dir_all(&path)) {
                Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {}
                outcome => outcome?,
            }
        }
        Ok(())
    })
}
