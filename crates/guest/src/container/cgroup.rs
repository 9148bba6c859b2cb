//! The control group of a container, or of one command: its limits, its freezer and its counters.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_guest_protocol::container::{Spec, Stats};
use rustix::time::{ClockId, clock_gettime};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::confinement::restrict_devices;
use crate::cgroup::ROOT;
use crate::error::Context;
use crate::os::{children, field, read_text, since_epoch};

#[derive(Clone)]
pub(crate) struct Cgroup(String);

impl Cgroup {
    pub(super) fn of(key: &str) -> Self {
        Self(format!("container-{key}"))
    }

    /// It lies beside the group of the command's `container` and has the same restrictions, because a group that has
    /// processes can pass no controller on.
    pub(crate) fn for_command(memory_bytes: Option<u64>, container: Option<&Spec>) -> io::Result<Self> {
        let group = Self(format!("command-{}", since_epoch().as_nanos()));
        let mut spec = container.cloned().unwrap_or_default();
        spec.limits.memory_bytes = spec.limits.memory_bytes.into_iter().chain(memory_bytes).min();
        group.prepare(&spec)?;
        fs::write(group.file("memory.oom.group"), "1").context("memory.oom.group")?;
        Ok(group)
    }

    fn file(&self, name: &str) -> PathBuf {
        Path::new(ROOT).join(&self.0).join(name)
    }

    pub(super) fn prepare(&self, Spec { limits, service, .. }: &Spec) -> io::Result<()> {
        self.remove();
        fs::create_dir_all(self.file(""))?;
        let cpus = rustix::thread::sched_getaffinity(None)?.count();
        // Services that are pinned take turns, so that they do not all crowd onto the first CPUs.
        let next_cpus = |count: u32| {
            let pinned =
                children(ROOT).filter(|group| !read_text(group.join("cpuset.cpus")).trim().is_empty());
            let first = pinned.fold(0, |first, _| first + count);
            Vec::from_iter((first..first + count).map(|cpu| (cpu % cpus).to_string())).join(",")
        };
        let settings = [
            ("memory.max", limits.memory_bytes.map(|bytes| bytes.to_string())),
            ("cpu.max", limits.cpu.map(|(quota, period)| format!("{quota} {period}"))),
            ("cpuset.cpus", limits.cpu_count.filter(|count| *count < cpus).map(next_cpus)),
            ("pids.max", limits.pids.map(|count| count.to_string())),
        ];
        for (name, value) in settings {
            value.iter().try_for_each(|value| fs::write(self.file(name), value).context(name))?;
        }
        if service.as_ref().is_some_and(|service| !service.is_privileged) {
            restrict_devices(&File::open(self.file(""))?)
                .context("restrict devices (the kernel needs CONFIG_CGROUP_BPF)")?;
        }
        Ok(())
    }

    /// A task that was on a CPU when the VM paused is charged for the whole pause. Setting the quota anew cancels that debt.
    pub(super) fn reset_cpu_quota(&self) {
        let _ = fs::read(self.file("cpu.max")).and_then(|quota| fs::write(self.file("cpu.max"), quota));
    }

    /// Removes the group once its last process has ended, which may be a daemon that has outlived its command.
    pub(crate) async fn remove_when_empty(self) -> io::Result<()> {
        let events = File::open(self.file("cgroup.events"))?;
        // SAFETY: a `File` stays open and the same until it is dropped.
        let events = unsafe { AsyncFd::register_with_interest(events, Interest::PRIORITY) }?;
        while field(&read_text(self.file("cgroup.events")), "populated") > 0 {
            events.ready(Interest::PRIORITY).await?.clear_ready();
        }
        self.remove();
        Ok(())
    }

    pub(super) fn remove(&self) {
        remove(&self.file(""));
    }

    /// Opens the list of the processes in the group, or in the group below it that `entry_point` has moved to.
    pub(crate) fn members(&self, entry_point: Option<u32>) -> io::Result<File> {
        let membership = entry_point.map(|pid| read_text(format!("/proc/{pid}/cgroup"))).unwrap_or_default();
        let group = membership.lines().find_map(|line| line.strip_prefix(&format!("0::/{}/", self.0)));
        File::options().write(true).open(self.file(group.unwrap_or_default()).join("cgroup.procs"))
    }

    pub(super) fn freeze(&self, is_frozen: bool) -> io::Result<()> {
        fs::write(self.file("cgroup.freeze"), if is_frozen { "1" } else { "0" })
    }

    pub(super) fn oom_kills(&self) -> u64 {
        field(&read_text(self.file("memory.events")), "oom_kill")
    }

    /// Whether the kernel has killed in it for its own limit, and not for the machine's.
    pub(crate) fn has_run_out_of_memory(&self) -> bool {
        self.oom_kills() > 0 && field(&read_text(self.file("memory.events")), "oom") > 0
    }

    pub(crate) fn cpu_time(&self) -> Duration {
        Duration::from_micros(field(&read_text(self.file("cpu.stat")), "usage_usec"))
    }

    pub(crate) fn kill(&self) {
        let _ = fs::write(self.file("cgroup.kill"), "1");
    }

    pub(super) fn stats(&self, entry_point: u32) -> Stats {
        let number = |name| read_text(self.file(name)).trim().parse::<u64>().ok();
        let cpu = read_text(self.file("cpu.stat"));
        let interfaces = read_text(format!("/proc/{entry_point}/net/dev"));
        let counters = interfaces.split_once("eth0:").map_or("", |(_, counters)| counters);
        let traffic =
            |column| counters.split_whitespace().nth(column).and_then(|it| it.parse().ok()).unwrap_or(0);
        let all_memory = || field(&read_text("/proc/meminfo"), "MemTotal:") << 10;
        Stats {
            cpus: rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count()),
            uptime: clock_gettime(ClockId::Monotonic).try_into().unwrap_or_default(),
            user_time: Duration::from_micros(field(&cpu, "user_usec")),
            system_time: Duration::from_micros(field(&cpu, "system_usec")),
            memory_bytes: number("memory.current").unwrap_or(0),
            peak_memory_bytes: number("memory.peak").unwrap_or(0),
            inactive_file_bytes: field(&read_text(self.file("memory.stat")), "inactive_file"),
            memory_limit: number("memory.max").unwrap_or_else(all_memory),
            pids: number("pids.current").unwrap_or(0),
            received_bytes: traffic(0),
            sent_bytes: traffic(8),
        }
    }
}

/// An earlier run may have made groups of its own, and a group that passes controllers on to them takes no process.
fn remove(group: &Path) {
    children(group).filter(|child| child.is_dir()).for_each(|child| remove(&child));
    let _ = fs::remove_dir(group);
}
