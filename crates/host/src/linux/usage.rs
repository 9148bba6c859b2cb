//! How much memory the host has, and how much memory and CPU time a process uses.

use std::fs::{self, read_to_string};
use std::io;
use std::path::Path;
use std::time::Duration;

use super::cgroup;
use super::procfs::{SYSTEM_TIME, USER_TIME, stat_field};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostMemory {
    pub total: u64,
    /// Free, or in a cache that can be dropped.
    pub available: u64,
}

impl HostMemory {
    /// Returns the machine's memory, followed by that of each control group that limits this process.
    pub fn read() -> io::Result<Vec<Self>> {
        let info = read_to_string("/proc/meminfo")?;
        let bytes = |name| field(&info, name).map(|kib| kib << 10).ok_or(io::ErrorKind::InvalidData);
        let machine = Self { total: bytes("MemTotal:")?, available: bytes("MemAvailable:")? };
        let memberships = read_to_string("/proc/self/cgroup").unwrap_or_default();
        let groups = of_groups(&memberships, cgroup::MOUNT.as_ref()).into_iter();
        Ok([machine].into_iter().chain(groups.filter(|group| group.total < machine.total)).collect())
    }
}

fn of_groups(memberships: &str, root: &Path) -> Vec<HostMemory> {
    let mut groups = Vec::new();
    for (controllers, path) in cgroup::memberships(memberships) {
        let (mount, limit, usage, prefix) = match controllers {
            "" => (root.into(), "memory.max", "memory.current", ""),
            "memory" => (root.join("memory"), "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
            _ => continue,
        };
        let of_group = |group: &Path| {
            let read = |name| read_to_string(mount.join(group).join(name)).ok();
            let total: u64 = read(limit)?.trim().parse().ok()?;
            let used: u64 = read(usage)?.trim().parse().ok()?;
            let stat = read("memory.stat")?;
            let list = |name| field(&stat, &format!("{prefix}{name}")).unwrap_or(0);
            let cache = list("active_file") + list("inactive_file");
            Some(HostMemory { total, available: total.saturating_sub(used.saturating_sub(cache)) })
        };
        groups.extend(Path::new(path).ancestors().filter_map(of_group));
    }
    groups
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    /// Resident anonymous memory and page tables.
    pub private_bytes: u64,
    pub cpu_time: Duration,
}

impl Usage {
    /// `process` is the directory `/proc/PID`.
    pub fn of(process: &Path) -> io::Result<Self> {
        const TICK: Duration = Duration::from_millis(10);
        let status = fs::read(process.join("status"))?;
        let status = String::from_utf8_lossy(&status);
        let kib: u64 = ["RssAnon:", "VmPTE:"].into_iter().filter_map(|name| field(&status, name)).sum();
        let stat = fs::read(process.join("stat"))?;
        let ticks = [USER_TIME, SYSTEM_TIME].into_iter().filter_map(|time| stat_field::<u32>(&stat, time));
        Ok(Self { private_bytes: kib << 10, cpu_time: TICK * ticks.sum() })
    }
}

/// The number after the word `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    text.split_whitespace().skip_while(|word| *word != name).nth(1)?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_limit_is_found_at_any_level_of_either_hierarchy() {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in [
            ("pod/own/memory.max", "max\n"),
            ("pod/memory.max", "1000\n"),
            ("pod/memory.current", "900\n"),
            ("pod/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n"),
            ("memory/memory.limit_in_bytes", "50\n"),
            ("memory/memory.usage_in_bytes", "30\n"),
            ("memory/memory.stat", "active_file 1\ntotal_active_file 5\n"),
        ] {
            std::fs::create_dir_all(root.path().join(path).parent().unwrap()).unwrap();
            std::fs::write(root.path().join(path), text).unwrap();
        }
        assert_eq!(
            of_groups("3:cpu:/pod\n2:memory:/docker/outside\n0::/pod/own\n", root.path()),
            [HostMemory { total: 50, available: 25 }, HostMemory { total: 1000, available: 400 }]
        );
    }
}
