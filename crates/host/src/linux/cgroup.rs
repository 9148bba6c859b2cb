//! Control groups of version 1 and 2, with limits on CPU time, memory and threads.

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

pub(super) const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// The kernel's default period for CPU quotas, in microseconds.
const CPU_PERIOD: u64 = 100_000;

#[derive(Clone, Serialize, Deserialize)]
pub struct Cgroup {
    /// Version 2 has one directory. Version 1 has one for each of [`CONTROLLERS`].
    directories: Vec<PathBuf>,
}

pub struct CgroupLimits {
    pub cpus: u64,
    pub memory_bytes: u64,
    pub threads: u64,
}

impl Cgroup {
    /// Creates a group whose children can have limits, as near to this process's own group as possible.
    pub fn create_parent(name: &str) -> Result<Self> {
        let text = fs::read_to_string("/proc/self/cgroup")?;
        let own = |controller: &str| {
            let (_, path) =
                memberships(&text).find(|(names, _)| names.split(',').any(|name| name == controller))?;
            let mount = Path::new(MOUNT).join(controller);
            // A container may have only its own group mounted.
            Some(mount.join(path)).filter(|own| own.exists()).or(Some(mount))
        };
        let directories = match CONTROLLERS.map(own) {
            [Some(cpu), Some(memory), Some(pids)] => vec![cpu, memory, pids],
            _ => vec![nearest_that_delegates(&own("").context("this host has no control groups")?)?],
        };
        let group = Self { directories }.child(name);
        for directory in &group.directories {
            fs::create_dir_all(directory)
                .with_context(|| format!("cannot create {}", directory.display()))?;
        }
        if let [unified] = &group.directories[..] {
            delegate(unified)?;
        }
        Ok(group)
    }

    /// Names a child group. [`Self::confine`] creates it.
    pub fn child(&self, name: &str) -> Self {
        Self { directories: self.directories.iter().map(|parent| parent.join(name)).collect() }
    }

    pub fn version(&self) -> u8 {
        if self.directories.len() == 1 { 2 } else { 1 }
    }

    /// Creates the group, sets its limits and moves the process `pid` into it. This blocks for some milliseconds.
    pub fn confine(&self, pid: i32, limits: &CgroupLimits) -> io::Result<()> {
        let files = match self.version() {
            1 => ["cpu.cfs_quota_us", "memory.limit_in_bytes", "pids.max"],
            _ => ["cpu.max", "memory.max", "pids.max"],
        };
        let values = [limits.cpus * CPU_PERIOD, limits.memory_bytes, limits.threads];
        self.directories.iter().try_for_each(fs::create_dir_all)?;
        for ((directory, file), value) in self.directories.iter().cycle().zip(files).zip(values) {
            match fs::write(directory.join(file), value.to_string()) {
                // Version 1 refuses more CPU time than the parent group has. The parent's limit then applies.
                Err(error) if error.kind() == ErrorKind::InvalidInput => {}
                outcome => outcome?,
            }
        }
        self.directories.iter().try_for_each(|own| fs::write(own.join("cgroup.procs"), pid.to_string()))
    }

    /// Removes the group and its children, except those that still contain a process.
    pub fn remove(&self) {
        for group in &self.directories {
            let entries = fs::read_dir(group).into_iter().flatten().flatten();
            let children = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
            children.for_each(|child| drop(fs::remove_dir(child.path())));
            let _ = fs::remove_dir(group);
        }
    }
}

/// Parses `/proc/PID/cgroup` into each hierarchy's controllers (none for version 2) and the group's relative path.
pub(super) fn memberships(text: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = text.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
    lines.map(|(controllers, path)| (controllers, path.trim_start_matches('/')))
}

/// In version 2 a group cannot have both processes and children with limits, so this looks at `own`'s ancestors.
fn nearest_that_delegates(own: &Path) -> Result<PathBuf> {
    let mut candidates = own.ancestors().take_while(|group| group.starts_with(MOUNT));
    if let Some(found) = candidates.find(|group| delegate(group).is_ok()) {
        return Ok(found.into());
    }
    // A container sees nothing above its own group, so move its processes into a child, as nested runtimes do.
    let root = Path::new(MOUNT);
    let vacate_root = || {
        fs::create_dir_all(root.join("init"))?;
        for pid in fs::read_to_string(root.join("cgroup.procs"))?.lines() {
            let _ = fs::write(root.join("init/cgroup.procs"), pid);
        }
        delegate(root)
    };
    vacate_root().with_context(|| format!("{MOUNT} is read-only, or lacks one of {CONTROLLERS:?}"))?;
    Ok(root.into())
}

fn delegate(group: &Path) -> io::Result<()> {
    let mut control = fs::File::options().write(true).open(group.join("cgroup.subtree_control"))?;
    control.write_all(CONTROLLERS.map(|name| format!("+{name}")).join(" ").as_bytes())
}
