//! Holds one command to its limits. Only a command with a limit on memory or CPU time gets a control group, because
//! making one takes time, and the command can see it.

use std::future::pending;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::keyed::{Limit, Limits};
use tokio::time::sleep;

use super::output::Transcript;
use crate::container::Cgroup;

const MIN_CPU_INTERVAL: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(crate) struct Enforcer {
    pub(super) time: Option<Duration>,
    limits: Limits,
    group: Option<Cgroup>,
}

impl Enforcer {
    pub(crate) fn of_time(time: Option<Duration>) -> Self {
        Self { time, limits: Limits::default(), group: None }
    }

    /// `container` is the one that the command runs in.
    pub(super) fn new(time: Option<Duration>, limits: Limits, container: Option<&Spec>) -> io::Result<Self> {
        let needs_group = limits.memory_bytes.is_some() || limits.cpu_time.is_some();
        let group = needs_group.then(|| Cgroup::for_command(limits.memory_bytes, container)).transpose()?;
        Ok(Self { time, limits, group })
    }

    pub(super) fn confine(&self, command: &mut Command) -> io::Result<()> {
        let Some(members) = self.group.as_ref().map(|group| group.members(None)).transpose()? else {
            return Ok(());
        };
        // SAFETY: the closure makes only a system call; it neither allocates nor locks.
        unsafe { command.pre_exec(move || Ok(rustix::io::write(&members, b"0").map(drop)?)) };
        Ok(())
    }

    pub(super) fn max_output(&self) -> u64 {
        self.limits.output_bytes.unwrap_or(u64::MAX)
    }

    /// Returns once the command has to be killed. For the limit on memory, the kernel does that.
    pub(super) async fn until_exceeded(&self, transcript: &Transcript) {
        let cpu_is_used_up = async {
            let Some(limit) = self.limits.cpu_time else { return pending().await };
            let cpus = rustix::thread::sched_getaffinity(None).map_or(1, |cpus| cpus.count());
            while let Some(left) = limit.checked_sub(self.cpu_time()) {
                sleep(MIN_CPU_INTERVAL.max(left / cpus)).await;
            }
        };
        tokio::select! {
            () = cpu_is_used_up => {}
            () = transcript.until_overflow(), if self.limits.output_bytes.is_some() => {}
        }
    }

    /// This is judged after the exit, so that it does not depend on how soon the agent has noticed.
    pub(super) fn exceeded(&self, transcript: &Transcript) -> Option<Limit> {
        if self.group.as_ref().is_some_and(Cgroup::has_run_out_of_memory) {
            Some(Limit::Memory)
        } else if self.limits.cpu_time.is_some_and(|limit| self.cpu_time() > limit) {
            Some(Limit::Cpu)
        } else {
            transcript.has_overflowed().then_some(Limit::Output)
        }
    }

    pub(super) fn cpu_time(&self) -> Duration {
        self.group.as_ref().map_or(Duration::ZERO, Cgroup::cpu_time)
    }

    /// Also reaches the processes that have left the command's session.
    pub(super) fn kill(&self) {
        self.group.iter().for_each(Cgroup::kill);
    }
}

impl Drop for Enforcer {
    fn drop(&mut self) {
        if let Some(group) = self.group.take() {
            tokio::spawn(group.remove_when_empty());
        }
    }
}
