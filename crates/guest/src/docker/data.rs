//! The engine's data directories. Overlayfs cannot be nested, so they are bind-mounted straight from the disk.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::Mode;
use rustix::io::Errno;
use rustix::mount::{self, MountPropagationFlags, OpenTreeFlags};

use super::engine::SOCKET;
use crate::error::Context;
use crate::journal::Journal;
use crate::os::children;
use crate::overlay;

/// Each directory's name on the disk, and its mount point. Stored disks hold the names, so they must not change.
const DATA: [(&str, &str); 2] = [("docker", "/var/lib/docker"), ("containerd", "/var/lib/containerd")];
/// A normal machine keeps these in a tmpfs. Here they survive a restart, and would name PIDs of other processes.
const STALE: [&str; 6] = [
    SOCKET,
    "/var/run/docker",
    "/var/run/docker.pid",
    "/var/run/docker-ssd.pid",
    "/run/docker",
    "/run/containerd",
];

/// Must be called before any engine runs.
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
    // Make mounts shared, as systemd does, for volumes that use mount propagation.
    Ok(mount::mount_change("/", MountPropagationFlags::SHARED | MountPropagationFlags::REC)?)
}

/// Whether `path` is a data directory with the disk mounted on it.
pub(crate) fn is_data(path: &Path) -> bool {
    let device = |path: &Path| path.metadata().map(|file| file.dev()).ok();
    DATA.iter().any(|(_, place)| path == Path::new(place)) && device(path) != device(Path::new("/"))
}

fn bind(disk: &File, name: &str, place: &str) -> io::Result<()> {
    match rustix::fs::mkdirat(disk, name, Mode::from(0o711)) {
        Err(Errno::EXIST) => {}
        outcome => outcome?,
    }
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
    overlay::attach(&mount::open_tree(disk, name, flags)?, place)
}

/// Whether any container has a restart policy, and so should run whenever the engine does.
pub(super) fn has_restarting_container() -> bool {
    let restarts = |container: PathBuf| {
        let config = fs::read(container.join("hostconfig.json")).unwrap_or_default();
        let config: serde_json::Value = serde_json::from_slice(&config).unwrap_or_default();
        config["RestartPolicy"]["Name"].as_str().is_some_and(|policy| !["", "no"].contains(&policy))
    };
    children("/var/lib/docker/containers").any(restarts)
}
