//! Reports what the task is doing and waiting for, so that the host can decide whether it may sleep, and until when.

mod sockets;
mod timers;

use std::collections::{HashMap, HashSet};
use std::net::IpAddr;
use std::path::PathBuf;

use aenv_guest_protocol::control::{Activity, Timer, Waits};

use self::sockets::Sockets;
pub(crate) use self::timers::timers;
use crate::os::{children, field, read_text};
use crate::procfs::{self, Stat, TICK};

/// Keeps the reply within what the host accepts.
const MAX_NAMES: usize = 1000;

/// `work` is any that the agent knows of already. A connection to one of the `services` stays within the sandbox.
pub(crate) fn measure(timers: Vec<Timer>, work: Option<String>, services: &[IpAddr]) -> Activity {
    let mut activity = Activity::default();
    let mut waits = Waits { work, timers, ..Waits::default() };
    let mut namespaces = HashMap::new();
    let mut servers = HashSet::new();
    for process in procfs::processes() {
        let Stat { pid, parent, ref name, .. } = process;
        let directory = PathBuf::from(format!("/proc/{pid}"));
        activity.cpu_time += TICK * process.cpu_ticks;
        activity.pid_sum += u64::from(pid);

        let namespace = directory.join("ns/net").read_link().unwrap_or_default();
        let sockets = namespaces.entry(namespace).or_insert_with(|| Sockets::of(&directory, services));
        let threads: Vec<_> = children(directory.join("task")).collect();
        if threads.iter().flat_map(|thread| Stat::read(thread)).any(|thread| thread.is_running) {
            waits
                .work
                .get_or_insert_with(|| format!("process {pid} ({name}) computes or waits for the disk"));
        } else if sockets.has_remote_peer {
            waits.work.get_or_insert_with(|| "it has a connection to another host".into());
        }

        // A server's workers run its program, and may have closed its sockets.
        let program = directory.join("exe").read_link().ok();
        if sockets.is_served_by(&directory) || servers.contains(&(parent, program.clone())) {
            servers.insert((pid, program));
        // `tail -f /dev/null` is a common way to keep a container alive, and looks at its file every second.
        } else if name != "tail" {
            let key = if waits.wakeups.len() < MAX_NAMES { name.clone() } else { String::new() };
            let count =
                |thread: &PathBuf| field(&read_text(thread.join("status")), "voluntary_ctxt_switches:");
            *waits.wakeups.entry(key).or_default() += threads.iter().map(count).sum::<u64>();
        }
    }
    let is_working = waits.work.is_some() || !waits.timers.is_empty();
    Activity { is_working, waits: Some(waits), ..activity }
}
