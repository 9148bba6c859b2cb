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
const SHOWN_QUOTA: &str = "/dev/.cpu.max";
const CGROUP2_MAGIC: rustix::fs::FsWord = 0x6367_7270;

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

/// Unless the sandbox is resizable, the limits are the machine's whole size and hold nothing back.
pub(crate) fn show_size(memory_bytes: u64) -> io::Result<()> {
    const PERIOD: u32 = 100_000;
    let quota = format!("{} {PERIOD}\n", rustix::thread::sched_getaffinity(None)?.count() * PERIOD);
    fs::write(SHOWN_QUOTA, &quota)?;
    for group in ["", LEAF] {
        // A kernel may lack either controller.
        let file = |name| Some(Path::new(ROOT).join(group).join(name)).filter(|file| file.exists());
        if let Some(file) = file("memory.max") {
            fs::write(file, memory_bytes.to_string())?;
        }
        // The quota is only shown. A task that is on a CPU when the VM pauses is charged for the whole pause, and a
        // real quota would then stop the agent and all the others for as long again.
        match file("cpu.max") {
            Some(file) if rustix::fs::statfs(&file)?.f_type == CGROUP2_MAGIC => {
                rustix::mount::mount_bind(SHOWN_QUOTA, file)?;
            }
            // An earlier size has put the stand-in there.
            Some(file) => fs::write(file, &quota)?,
            None => {}
        }
    }
    fs::remove_file(SHOWN_QUOTA)
}
