//! The container's control group: its limits, its freezer and its counters.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_guest_protocol::container::{Limits, Stats};
use rustix::time::{ClockId, clock_gettime};

use crate::cgroup::ROOT;
use crate::error::Context;
use crate::os::{children, field, read_text};

fn file(name: &str) -> PathBuf {
    Path::new(ROOT).join("container").join(name)
}

pub(super) fn prepare(limits: &Limits) -> io::Result<()> {
    remove(&file(""));
    fs::create_dir_all(file(""))?;
    let settings = [
        ("memory.max", limits.memory_bytes.map(|bytes| bytes.to_string())),
        ("cpu.max", limits.cpu.map(|(quota, period)| format!("{quota} {period}"))),
        ("pids.max", limits.pids.map(|count| count.to_string())),
    ];
    settings
        .iter()
        .try_for_each(|(name, value)| value.iter().try_for_each(|it| fs::write(file(name), it).context(name)))
}

/// A task that was on a CPU when the VM paused is charged for the whole pause. Setting the quota anew cancels that debt.
pub(super) fn reset_cpu_quota() {
    // This fails if no container has run.
    let _ = fs::read(file("cpu.max")).and_then(|quota| fs::write(file("cpu.max"), quota));
}

/// An earlier run may have made groups of its own, and a group that passes controllers on to them takes no process.
fn remove(group: &Path) {
    children(group).filter(|child| child.is_dir()).for_each(|child| remove(&child));
    let _ = fs::remove_dir(group);
}

/// Opens the list of the processes in the container's group, or in the group that `entry_point` has moved to.
pub(super) fn members(entry_point: Option<u32>) -> io::Result<File> {
    let membership = entry_point.map(|pid| read_text(format!("/proc/{pid}/cgroup"))).unwrap_or_default();
    let group = membership.lines().find_map(|line| line.strip_prefix("0::/container/")).unwrap_or_default();
    File::options().write(true).open(file(group).join("cgroup.procs"))
}

pub(super) fn freeze(is_frozen: bool) -> io::Result<()> {
    fs::write(file("cgroup.freeze"), if is_frozen { "1" } else { "0" })
}

pub(super) fn oom_kills() -> u64 {
    field(&read_text(file("memory.events")), "oom_kill")
}

pub(super) fn stats() -> Stats {
    let number = |path: PathBuf| read_text(path).trim().parse::<u64>().ok();
    let cpu = read_text(file("cpu.stat"));
    let traffic = |name| number(Path::new("/sys/class/net/eth0/statistics").join(name)).unwrap_or(0);
    let all_memory = || field(&read_text("/proc/meminfo"), "MemTotal:") << 10;
    Stats {
        cpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count()),
        uptime: clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default(),
        user_time: Duration::from_micros(field(&cpu, "user_usec")),
        system_time: Duration::from_micros(field(&cpu, "system_usec")),
        memory_bytes: number(file("memory.current")).unwrap_or(0),
        peak_memory_bytes: number(file("memory.peak")).unwrap_or(0),
        inactive_file_bytes: field(&read_text(file("memory.stat")), "inactive_file"),
        memory_limit: number(file("memory.max")).unwrap_or_else(all_memory),
        pids: number(file("pids.current")).unwrap_or(0),
        received_bytes: traffic("rx_bytes"),
        sent_bytes: traffic("tx_bytes"),
    }
}
