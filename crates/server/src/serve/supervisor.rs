//! The process that `aenv serve` starts as. It keeps one process ID for a service manager, while workers come and go.
//!
//! ```text
//! SIGHUP ──▶ a new worker prepares ──SIGUSR1──▶ it serves, and the old one finishes its requests and exits
//!                     │ fails
//!                     ▼
//!            the old one goes on
//! ```
//!
//! An upgrade replaces only the workers. So the supervisor does as little as it can, and what it expects of a worker
//! (`--worker`, the signal and the exit statuses) never changes.

use std::fs::File;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::process::{Command, ExitCode};
use std::time::{Duration, Instant};

use aenv_client::local::variable;
use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitOptions, WaitStatus, kill_process};

use super::signals;
use crate::config::{Config, ServeFlags};
use crate::home::Home;
use crate::log;

/// With this status a worker asks to be started again.
pub(super) const RESTART: u8 = 75;
/// The workers of a supervisor that was killed hold the home for a moment longer.
const HOME_TIMEOUT: Duration = Duration::from_secs(3);

struct Workers {
    /// The path is read at the start, because `/proc` names a deleted file once an upgrade has replaced the program.
    program: PathBuf,
    /// Every worker inherits this lock, so the home is free only when all of them are gone.
    home_lock: File,
    starting: Option<Pid>,
    serving: Option<Pid>,
    retired: Vec<Pid>,
}

pub(crate) fn supervise(home: &Home, flags: ServeFlags) -> Result<ExitCode> {
    signals::block();
    log::start(Config::load(home, flags)?.log_format);
    ensure!(rustix::process::geteuid().is_root(), "the server makes namespaces and mounts: run it as root");
    let program = std::env::current_exe()?;
    let mut workers =
        Workers { program, home_lock: lock_home(home)?, starting: None, serving: None, retired: Vec::new() };
    workers.start()?;
    let mut is_stopping = false;
    let mut is_reload_due = false;
    loop {
        match signals::wait() {
            libc::SIGUSR1 => workers.promote(),
            libc::SIGHUP => is_reload_due = true,
            libc::SIGCHLD => {}
            _ => is_stopping = true,
        }
        match workers.reap() {
            Some(RESTART) if !is_stopping => workers.start()?,
            Some(status) => return Ok(status.into()),
            None => {}
        }
        // A stop or a reload waits until a starting worker has reported or exited. Only then is it known which
        // worker serves.
        if let Some(starting) = workers.starting {
            if is_stopping {
                let _ = kill_process(starting, Signal::TERM);
            }
            continue;
        }
        if is_stopping {
            workers.stop();
        } else if std::mem::take(&mut is_reload_due)
            && let Err(error) = workers.start()
        {
            tracing::error!("not reloading: {error:#}");
        }
    }
}

/// Makes the calling worker die with its supervisor, as if the two were one process.
pub(super) fn attach_to(supervisor: i32) -> Result<()> {
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
    ensure!(Pid::as_raw(rustix::process::getppid()) == supervisor, "--worker is for `aenv serve` itself");
    Ok(())
}

/// Tells the supervisor that the calling worker is now the one that serves.
pub(super) fn report_ready() -> Result<()> {
    Ok(kill_process(rustix::process::getppid().context("the supervisor is gone")?, Signal::USR1)?)
}

impl Workers {
    fn start(&mut self) -> Result<()> {
        let mut command = Command::new(&self.program);
        command.args(std::env::args_os().skip(1)).arg(format!("--worker={}", std::process::id()));
        let worker = aenv_host::start(command.stdin(self.home_lock.try_clone()?))?;
        self.starting = Some(Pid::from_child(&worker));
        Ok(())
    }

    fn promote(&mut self) {
        let Some(ready) = self.starting.take() else { return };
        self.retired.extend(self.serving.replace(ready));
        if let Err(error) = notify_systemd("READY=1") {
            tracing::warn!("cannot tell systemd that the server is ready: {error}");
        }
    }

    /// Retired workers are killed at once, because the sandboxes that their streams lead to are about to be paused.
    fn stop(&self) {
        self.retired.iter().for_each(|worker| _ = kill_process(*worker, Signal::KILL));
        self.serving.iter().for_each(|worker| _ = kill_process(*worker, Signal::TERM));
    }

    /// Reaps children. If the worker that the server depends on has ended, this kills the others and returns its
    /// status. In a container it also reaps orphans, as PID 1 must.
    fn reap(&mut self) -> Option<u8> {
        while let Ok(Some((child, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            // A new worker reports before its predecessor can exit, so a pending report is handled before the exit.
            if signals::take_pending(libc::SIGUSR1) {
                self.promote();
            }
            let was_needed = self.serving.or(self.starting) == Some(child);
            self.retired.retain(|worker| *worker != child);
            self.starting.take_if(|worker| *worker == child);
            self.serving.take_if(|worker| *worker == child);
            if was_needed {
                for worker in self.retired.drain(..).chain(self.starting.take()) {
                    let _ = kill_process(worker, Signal::KILL);
                    let _ = rustix::process::waitpid(Some(worker), WaitOptions::empty());
                }
                return Some(exit_code(status));
            }
        }
        None
    }
}

fn exit_code(status: WaitStatus) -> u8 {
    let number = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
    number.and_then(|number| number.try_into().ok()).unwrap_or(1)
}

fn lock_home(home: &Home) -> Result<File> {
    let began = Instant::now();
    loop {
        match home.claim() {
            Err(_) if began.elapsed() < HOME_TIMEOUT => std::thread::sleep(Duration::from_millis(20)),
            outcome => return outcome,
        }
    }
}

/// Sends `state` to systemd, if systemd has asked for notifications.
fn notify_systemd(state: &str) -> std::io::Result<()> {
    let Some(socket) = variable("NOTIFY_SOCKET") else { return Ok(()) };
    let address = socket
        .strip_prefix('@')
        .map_or_else(|| SocketAddr::from_pathname(&socket), SocketAddr::from_abstract_name)?;
    UnixDatagram::unbound()?.send_to_addr(state.as_bytes(), &address).map(drop)
}
