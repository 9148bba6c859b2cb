//! The container's processes, with the IDs that they have inside it.

use std::collections::HashMap;
use std::fs;
use std::time::Duration;

use aenv_guest_protocol::container::ProcessInfo;
use rustix::time::{ClockId, clock_gettime};

use crate::account::Accounts;
use crate::os::{field, read_text};
use crate::procfs::{self, TICK};

/// A process that has gone has the ID 0.
pub(super) fn inner_pid(pid: u32) -> u32 {
    let status = read_text(format!("/proc/{pid}/status"));
    let ids = status.lines().find_map(|line| line.strip_prefix("NSpid:"));
    ids.and_then(|ids| ids.split_whitespace().nth(1)?.parse().ok()).unwrap_or(0)
}

pub(super) fn list(entry_point: u32, accounts: &Accounts) -> Vec<ProcessInfo> {
    let namespace = |pid| fs::read_link(format!("/proc/{pid}/ns/pid")).ok();
    let own = namespace(entry_point);
    let members =
        Vec::from_iter(procfs::processes().filter(|process| own.is_some() && namespace(process.pid) == own));
    let inner: HashMap<_, _> = members.iter().map(|process| (process.pid, inner_pid(process.pid))).collect();
    let uptime = Duration::try_from(clock_gettime(ClockId::Boottime)).unwrap_or_default();
    let describe = |process: &procfs::Stat| {
        let read = |name| read_text(format!("/proc/{}/{name}", process.pid));
        let command = read("cmdline").trim_end_matches('\0').replace('\0', " ");
        ProcessInfo {
            user: accounts.user_name(field(&read("status"), "Uid:").try_into().unwrap_or(0)),
            pid: inner[&process.pid],
            parent: inner.get(&process.parent).copied().unwrap_or(0),
            age: uptime.saturating_sub(TICK * process.start_ticks),
            cpu_time: TICK * process.cpu_ticks,
            command: command.chars().take(4096).collect(),
        }
    };
    members.iter().map(describe).collect()
}
