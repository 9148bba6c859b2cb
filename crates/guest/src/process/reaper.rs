//! PID 1 inherits every orphan, so one task collects all exits and passes on those that someone expects.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};

use aenv_guest_protocol::process::Exit;
use aenv_sync::lock;
use rustix::process::{Pid, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

#[derive(Clone)]
pub(crate) struct Reaper {
    expected: Arc<Mutex<HashMap<Pid, oneshot::Sender<Exit>>>>,
}

impl Reaper {
    pub(crate) fn start() -> io::Result<Self> {
        let reaper = Self { expected: Arc::default() };
        let expected = reaper.expected.clone();
        let mut deaths = signal(SignalKind::child())?;
        tokio::spawn(async move {
            while deaths.recv().await.is_some() {
                while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                    let _ = lock(&expected).remove(&pid).map(|waiter| waiter.send(describe(status)));
                }
            }
        });
        Ok(reaper)
    }

    /// Must be called right after the spawn, with no `await` between, or the exit could be missed.
    pub(crate) fn expect(&self, pid: Pid) -> oneshot::Receiver<Exit> {
        let (sender, receiver) = oneshot::channel();
        lock(&self.expected).insert(pid, sender);
        receiver
    }
}

fn describe(status: WaitStatus) -> Exit {
    let exited = || Exit::with_code(status.exit_status().unwrap_or_default());
    status.terminating_signal().map_or_else(exited, Exit::by_signal)
}
