//! The control groups that the task sees. As in a container, their files show the sandbox's size, which runtimes read.
//!
//! The machine's root group has no such files, so the task's root is a group below it. All processes are one level
//! further down, because a group that has processes cannot pass controllers on to a container engine's groups.

use std::path::Path;
use std::{fs, io};

use rustix::mount::{MountFlags, UnmountFlags};
use rustix::thread::UnshareFlags;

use crate::os;

pub(crate) const ROOT: &str = "/sys/fs/cgroup";
const LEAF: &str = "init";

pub(crate) fn enter() -> io::Result<()> {
    // Without the option, each process that joins a container's group would wait for an RCU grace period.
    let mount = || os::mount("cgroup", ROOT, "cgroup2", MountFlags::NOSUID, c"favordynmods");
    mount()?;
    let controllers = os::read_text(Path::new(ROOT).join("cgroup.controllers"));
    let enabled: String = controllers.split_whitespace().map(|name| format!("+{name} ")).collect();
    let descend = |parent: &Path, name| {
        fs::create_dir(parent.join(name))?;
        fs::write(parent.join(name).join("cgroup.procs"), "0")?;
        fs::write(parent.join("cgroup.subtree_control"), &enabled)
    };
    descend(ROOT.as_ref(), "task")?;
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWCGROUP) }?;
    rustix::mount::unmount(ROOT, UnmountFlags::empty())?;
    mount()?;
    descend(ROOT.as_ref(), LEAF)
}

/// The limits are the machine's whole size, so they hold nothing back.
pub(crate) fn show_size(memory_bytes: u64) -> io::Result<()> {
    const PERIOD: u32 = 100_000;
    let quota = rustix::thread::sched_getaffinity(None)?.count() * PERIOD;
    let limits = [("memory.max", memory_bytes.to_string()), ("cpu.max", format!("{quota} {PERIOD}"))];
    for group in ["", LEAF] {
        for (name, limit) in &limits {
            let file = Path::new(ROOT).join(group).join(name);
            // A kernel may lack the controller.
            if file.exists() {
                fs::write(file, limit)?;
            }
        }
    }
    Ok(())
}
