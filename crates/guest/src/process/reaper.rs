//! PID 1 inherits every orphan, so one task collects all exits and passes on those that someone expects.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_guest_protocol::keyed::Usage;
use aenv_guest_protocol::process::Exit;
use aenv_sync::lock;
use rustix::process::Pid;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// The usage lacks its time, which the kernel does not report.
pub(crate) type Reaped = (Exit, Usage);

#[derive(Clone)]
pub(crate) struct Reaper {
    expected: Arc<Mutex<HashMap<Pid, oneshot::Sender<Reaped>>>>,
}

impl Reaper {
    pub(crate) fn start() -> io::Result<Self> {
        let reaper = Self { expected: Arc::default() };
        let expected = reaper.expected.clone();
        let mut deaths = signal(SignalKind::child())?;
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                while let Some((pid, reaped)) = reap() {
                    let _ = lock(&expected).remove(&pid).map(|waiter| waiter.send(reaped));
                }
            }
        });
        Ok(reaper)
    }

    /// Must be called right after the spawn, with no `await` between, or the exit could be missed.
    pub(crate) fn expect(&self, pid: Pid) -> oneshot::Receiver<Reaped> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.expected).insert(pid, sender);
        receiver
    }
}

fn reap() -> Option<(Pid, Reaped)> {
    let mut status = 0;
    // SAFETY: the structure has only numbers, for which zero is valid.
    let mut used: libc::rusage = unsafe { std::mem::zeroed() };
    // SAFETY: the call writes only to the two places, which outlive it.
    let pid = unsafe { libc::wait4(-1, &raw mut status, libc::WNOHANG, &raw mut used) };
    let exit = match libc::WIFSIGNALED(status) {
        true => Exit::by_signal(libc::WTERMSIG(status)),
        false => Exit::with_code(libc::WEXITSTATUS(status)),
    };
    let time =
        |it: libc::timeval| Duration::from_micros((it.tv_sec * 1_000_000 + it.tv_usec).cast_unsigned());
    let usage = Usage {
        time: Duration::ZERO,
        cpu_time: time(used.ru_utime) + time(used.ru_stime),
        peak_memory_bytes: used.ru_maxrss.cast_unsigned() << 10,
    };
    Some((Pid::from_raw(pid.max(0))?, (exit, usage)))
}
