//! A control group for each VMM, in one for all of a server's.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use aenv_types::Id;
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::Size;

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];
/// In microseconds.
const PERIOD: u64 = 100_000;

/// The directories of one server: with version 2 there is one, and with version 1 one for each controller.
pub(super) struct Groups(Vec<PathBuf>);

/// Says where VMMs' groups would go.
pub fn check() -> Result<String> {
    let groups = Groups::open(&format!("check-{}", Id::random()))?;
    groups.close();
    Ok(format!("version {}", if groups.0.len() == 1 { 2 } else { 1 }))
}

impl Groups {
    pub(super) fn open(name: &str) -> Result<Self> {
        let (memberships, name) = (fs::read_to_string("/proc/self/cgroup")?, format!("aenv-{name}"));
        let own = |controller: &str| {
            let lines = memberships.lines().filter_map(|line| line.split_once(':')?.1.split_once(':'));
            let (_, path) =
                lines.into_iter().find(|(names, _)| names.split(',').any(|name| name == controller))?;
            let mount = Path::new(MOUNT).join(controller);
            // A container may have only its own group mounted.
            Some(mount.join(path.trim_start_matches('/'))).filter(|own| own.exists()).or(Some(mount))
        };
        let parents = match CONTROLLERS.map(own) {
            [Some(cpu), Some(memory), Some(pids)] => vec![cpu, memory, pids],
            _ => vec![nearest_that_delegates(&own("").context("this host has no control groups")?)?],
        };
        let groups = Self(parents.iter().map(|parent| parent.join(&name)).collect());
        for group in &groups.0 {
            fs::create_dir_all(group).with_context(|| format!("cannot create {}", group.display()))?;
        }
        if let [unified] = &groups.0[..] {
            delegate(unified)?;
        }
        Ok(groups)
    }

    /// Removes those that have no process.
    pub(super) fn close(&self) {
        for group in &self.0 {
            let children = fs::read_dir(group).into_iter().flatten().flatten().map(|entry| entry.path());
            children.chain([group.clone()]).for_each(|directory| drop(fs::remove_dir(directory)));
        }
    }

    pub(super) fn new_group(&self, size: Size) -> Group {
        let name = Id::random();
        Group { directories: self.0.iter().map(|parent| parent.join(name.as_str())).collect(), size }
    }
}

/// With version 2 a group has either processes or children with limits, so the server's own will not do.
fn nearest_that_delegates(own: &Path) -> Result<PathBuf> {
    let mut candidates = own.ancestors().take_while(|group| group.starts_with(MOUNT));
    if let Some(found) = candidates.find(|group| delegate(group).is_ok()) {
        return Ok(found.into());
    }
    // A container sees nothing above its own group. Its processes make way, as they would for a nested runtime.
    let (root, aside) = (Path::new(MOUNT), Path::new(MOUNT).join("init"));
    let make_way = || {
        fs::create_dir_all(&aside)?;
        for process in fs::read_to_string(root.join("cgroup.procs"))?.lines() {
            let _ = fs::write(aside.join("cgroup.procs"), process);
        }
        delegate(root)
    };
    make_way().with_context(|| format!("{MOUNT} is read-only, or lacks one of {CONTROLLERS:?}"))?;
    Ok(root.into())
}

fn delegate(group: &Path) -> io::Result<()> {
    let mut control = fs::File::options().write(true).open(group.join("cgroup.subtree_control"))?;
    io::Write::write_all(&mut control, CONTROLLERS.map(|name| format!("+{name}")).join(" ").as_bytes())
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Group {
    directories: Vec<PathBuf>,
    size: Size,
}

impl Group {
    /// Makes it, and moves `process` there. That takes the kernel some milliseconds.
    pub(crate) fn confine(&self, process: i32) -> io::Result<()> {
        let (vcpus, promised) = (u64::from(self.size.vcpus), u64::from(self.size.memory_mib) << 20);
        // Each with room for the VMM's own work: a guest that uses all that it was promised reaches none of them.
        let (time, memory, threads) =
            ((vcpus + 1) * PERIOD, promised + promised / 4 + (256 << 20), vcpus + 96);
        let limits = match &self.directories[..] {
            [cpu, bytes, pids] => [
                (cpu, "cpu.cfs_quota_us", time),
                (bytes, "memory.limit_in_bytes", memory),
                (pids, "pids.max", threads),
            ],
            [all, ..] => [(all, "cpu.max", time), (all, "memory.max", memory), (all, "pids.max", threads)],
            [] => return Ok(()),
        };
        self.directories.iter().try_for_each(fs::create_dir_all)?;
        for (directory, name, value) in limits {
            match fs::write(directory.join(name), value.to_string()) {
                // Version 1 refuses more time than a parent has, and then the parent's limit holds.
                Err(error) if error.kind() == io::ErrorKind::InvalidInput => {}
                outcome => outcome?,
            }
        }
        self.directories.iter().try_for_each(|own| fs::write(own.join("cgroup.procs"), process.to_string()))
    }

    /// Once its process is gone.
    pub(crate) fn remove(&self) {
        self.directories.iter().for_each(|directory| drop(fs::remove_dir(directory)));
    }
}
