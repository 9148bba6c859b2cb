//! Signals a command together with all that it has started.

use std::collections::{HashMap, HashSet};

use aenv_guest_protocol::keyed::Usage;
use rustix::process::{Pid, Signal};

use crate::os::{field, read_text};
use crate::procfs::{self, Stat, TICK};

/// A process may fork between being listed and being signalled, so the search is repeated.
const MAX_ROUNDS: usize = 8;

/// Signals the session that `leader` has made, and the descendants of its members. A process group would not do:
/// `timeout` makes a new one, and `su` even a new session. A daemon has left both the session and its parent, and lives.
///
/// Returns what they have used. The leader's exit will not tell, because it dies before it can wait for the others.
pub(super) fn signal_all(leader: u32, signal: Signal) -> Usage {
    let mut signalled = HashSet::new();
    let mut usage = Usage::default();
    // A process may answer any other signal by starting the ones that clean up after it.
    for _ in 0..if signal == Signal::KILL { MAX_ROUNDS } else { 1 } {
        let mut members = members(leader);
        members.retain(|process| signalled.insert(process.pid));
        if members.is_empty() {
            break;
        }
        // A shell that saw its child die first would go on, and might exit with 0.
        members.sort_by_key(|process| process.pid != leader);
        for Stat { pid, cpu_ticks, .. } in members {
            let peak = field(&read_text(format!("/proc/{pid}/status")), "VmHWM:") << 10;
            usage.peak_memory_bytes = usage.peak_memory_bytes.max(peak);
            usage.cpu_time += TICK * cpu_ticks;
            send(pid, signal);
        }
    }
    // The task may have unmounted /proc.
    if !signalled.contains(&leader) {
        send(leader, signal);
    }
    usage
}

fn members(leader: u32) -> Vec<Stat> {
    let mut children = HashMap::<u32, Vec<Stat>>::new();
    let mut members = Vec::new();
    for process in procfs::processes() {
        match process.session == leader || process.pid == leader {
            true => members.push(process),
            false => children.entry(process.parent).or_default().push(process),
        }
    }
    let mut next = 0;
    while let Some(member) = members.get(next) {
        members.extend(children.remove(&member.pid).unwrap_or_default());
        next += 1;
    }
    members
}

fn send(pid: u32, signal: Signal) {
    // This fails only if the process has ended.
    let _ = Pid::from_raw(pid.cast_signed()).map(|pid| rustix::process::kill_process(pid, signal));
}
