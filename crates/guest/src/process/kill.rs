//! Signals a command together with all that it has started.

use std::collections::{HashMap, HashSet};

use rustix::process::{Pid, Signal};

use crate::procfs;

/// A process may fork between being listed and being signalled, so the search is repeated.
const MAX_ROUNDS: usize = 8;

/// Signals the session that `leader` has made, and the descendants of its members. A process group would not do:
/// `timeout` makes a new one, and `su` even a new session. A daemon has left both the session and its parent, and lives.
pub(super) fn signal_all(leader: u32, signal: Signal) {
    let mut signalled = HashSet::new();
    // A process may answer any other signal by starting the ones that clean up after it.
    for _ in 0..if signal == Signal::KILL { MAX_ROUNDS } else { 1 } {
        let mut children = HashMap::<u32, Vec<u32>>::new();
        let mut pending = vec![leader];
        for process in procfs::processes() {
            let list = if process.session == leader {
                &mut pending
            } else {
                children.entry(process.parent).or_default()
            };
            list.push(process.pid);
        }
        let before = signalled.len();
        while let Some(pid) = pending.pop() {
            pending.extend(children.remove(&pid).unwrap_or_default());
            if signalled.insert(pid) {
                // This fails only if the process has ended.
                let _ =
                    Pid::from_raw(pid.cast_signed()).map(|pid| rustix::process::kill_process(pid, signal));
            }
        }
        if signalled.len() == before {
            return;
        }
    }
}
