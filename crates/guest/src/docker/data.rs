//! The engine's directories. An overlay cannot hold another's upper directory, so its data lies beside the root's.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use rustix::fs::{CWD, Mode};
use rustix::io::Errno;
use rustix::mount::{self, MountPropagationFlags, MoveMountFlags, OpenTreeFlags};

use super::SOCKET;
use crate::Context;
use crate::journal::Journal;

/// Names on the disk, and their places. Disks hold the names: they can never change.
const DATA: [(&str, &str); 2] = [("docker", "/var/lib/docker"), ("containerd", "/var/lib/containerd")];
/// A booted machine has these in memory. Here they outlast their processes, whose numbers others then get.
const STALE: [&str; 6] = [
    SOCKET,
    "/var/run/docker",
    "/var/run/docker.pid",
    "/var/run/docker-ssd.pid",
    "/run/docker",
    "/run/containerd",
];

/// Comes before any engine has run.
pub(crate) fn prepare(disk: &File, journal: &Journal) -> io::Result<()> {
    for path in STALE {
        let _ = fs::remove_file(path).or_else(|_| fs::remove_dir_all(path));
    }
    for (name, place) in DATA {
        if fs::read_dir(place).is_ok_and(|mut entries| entries.next().is_some()) {
            journal.warn(&format!("the image's files in {place} are hidden: load images with `docker load`"));
        }
        bind(disk, name, place).context(format!("mount {place}"))?;
    }
    // As systemd does, for volumes that pass mounts on.
    Ok(mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

/// Whether `path` is one of the places, with the disk mounted on it.
pub(crate) fn is_data(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|file| file.dev()).ok();
    DATA.iter().any(|(_, place)| path == Path::new(place)) && device(path) != device(Path::new("/"))
}

fn bind(disk: &File, name: &str, place: &str) -> io::Result<()> {
    match rustix::fs::mkdirat(disk, name, Mode::from(0o711)) {
        Err(Errno::EXIST) => {}
        outcome => outcome?,
    }
    fs::create_dir_all(place)?;
    let tree =
        mount::open_tree(disk, name, OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC)?;
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_SYMLINKS;
    Ok(mount::move_mount(tree, "", CWD, place, flags)?)
}

/// Whether it has a container that is to run whenever the engine does.
pub(super) fn has_restarting_container() -> bool {
    let restarts = |container: fs::DirEntry| {
        let config = fs::read(container.path().join("hostconfig.json")).unwrap_or_default();
        let config: serde_json::Value = serde_json::from_slice(&config).unwrap_or_default();
        config["RestartPolicy"]["Name"].as_str().is_some_and(|policy| !["", "no"].contains(&policy))
    };
    fs::read_dir("/var/lib/docker/containers").into_iter().flatten().flatten().any(restarts)
}
