//! Splits PID 1 in two, so that the agent is PID 1 of a process tree like a container's, which has no kernel threads.

use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::fs::{Mode, OFlags};
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{Pid, WaitOptions};
use rustix::system::RebootCommand;
use rustix::thread::UnshareFlags;

use crate::error::Context;
use crate::os;

/// A container's host has been up for a while. Programs that take 0 on the monotonic clock for "long ago" count on that.
const UPTIME_SECONDS: u32 = 86_400;
const OOM_SCORE: &std::ffi::CStr = c"/proc/self/oom_score_adj";

/// Returns in the agent. The machine's own PID 1 stays in here, and ends the machine when the agent ends.
///
/// The caller must have no other thread.
pub(crate) fn become_agent() -> io::Result<()> {
    os::mount("proc", "/proc", "proc", MountFlags::empty(), c"")?;
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    if unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWTIME) }.is_ok() {
        let offsets = format!("monotonic {UPTIME_SECONDS} 0\nboottime {UPTIME_SECONDS} 0\n");
        fs::write("/proc/self/timens_offsets", offsets)?;
    }
    // The OOM killer spares only the machine's own PID 1 by itself.
    set_oom_score(b"-1000")?;
    rustix::mount::unmount("/proc", UnmountFlags::empty())?;

    // The root directory stays shared with the kernel's threads, which look for the module loader in it.
    let flags = libc::CLONE_NEWPID | libc::CLONE_FS | libc::SIGCHLD;
    // SAFETY: with no new stack and no shared memory this is a fork, of a process that has one thread.
    let child = unsafe { libc::syscall(libc::SYS_clone, flags, 0, 0, 0, 0) };
    let child: i32 = child.try_into().map_err(io::Error::other)?;
    os::check(child).context("start the agent (the kernel needs CONFIG_PID_NS)")?;
    Pid::from_raw(child).map_or_else(raise_priority, wait_for)
}

fn wait_for(agent: Pid) -> io::Result<()> {
    let status = rustix::process::waitpid(Some(agent), WaitOptions::empty())?.map(|(_, status)| status);
    // This is how the kernel reports that a process of the namespace has asked for a reboot or a halt.
    if let Some(libc::SIGHUP | libc::SIGINT) = status.and_then(|status| status.terminating_signal()) {
        rustix::system::reboot(RebootCommand::Restart)?;
    }
    Err(io::Error::other(format!("the agent has ended: {status:?}")))
}

/// Lets the agent answer however busy the task is. Its children and its other threads get the usual priority.
fn raise_priority() -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority: 0 };
    let policy = libc::SCHED_OTHER | libc::SCHED_RESET_ON_FORK;
    // SAFETY: the call only reads `parameters`.
    os::check(unsafe { libc::sched_setscheduler(0, policy, &raw const parameters) })?;
    Ok(rustix::process::setpriority_process(None, -20)?)
}

/// Keeps a child from inheriting the agent's protection from the OOM killer.
pub(crate) fn expose_to_oom_killer(command: &mut Command) {
    // This fails only if the task has unmounted /proc, and its commands must run even then.
    let in_child = || set_oom_score(b"0").or(Ok(()));
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
}

fn set_oom_score(score: &[u8]) -> io::Result<()> {
    let file = rustix::fs::open(OOM_SCORE, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(file, score).map(drop)?)
}
