//! Processes that outlive the server: starting them, finding them again, and learning how they ended.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions, waitid};
use serde::{Deserialize, Serialize};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

use super::procfs::{EXIT_CODE, START_TIME, STATE, boot_id, stat_field};
use super::socket::connect;

/// A process, held by a pidfd so that a reused PID is never mistaken for it. Dropping this leaves it running.
pub struct Process {
    pid: Pid,
    pidfd: AsyncFd<OwnedFd>,
    status: OnceLock<Option<ExitStatus>>,
}

/// Identifies a process in a file. A PID alone would not, because the kernel reuses PIDs.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ProcessIdentity {
    boot: String,
    pid: i32,
    #[serde(rename = "tick")]
    start_time: u64,
}

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        Self::from_child(start(command)?)
    }

    pub fn from_child(mut child: Child) -> io::Result<Self> {
        Self::open(Pid::from_child(&child)).inspect_err(|_| drop(child.kill().and_then(|()| child.wait())))
    }

    /// Finds the process that has `identity`, unless it has been reaped.
    pub fn find(identity: &ProcessIdentity) -> io::Result<Option<Self>> {
        let found = Self::open(Pid::from_raw(identity.pid).ok_or(ErrorKind::InvalidData)?)
            .and_then(|process| Ok((process.identity()? == *identity).then_some(process)));
        unless_gone(found).map(Option::flatten)
    }

    /// Finds a process whose only environment variable is `name`, set to `value`. This scans all of `/proc`.
    pub fn find_by_variable(name: &str, value: &str) -> io::Result<Option<Self>> {
        let wanted = format!("{name}={value}\0").into_bytes();
        let found = fs::read_dir("/proc")?.flatten().find_map(|entry| {
            let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
            (fs::read(entry.path().join("environ")).ok()? == wanted).then_some(pid)
        });
        found.map_or(Ok(None), |pid| unless_gone(Self::open(pid)))
    }

    /// Finds the process that listens on `socket`, if any does.
    pub async fn listening_on(socket: &Path) -> io::Result<Option<Self>> {
        let Some(stream) = unless_gone(connect(socket).await)? else { return Ok(None) };
        stream.peer_cred()?.pid().and_then(Pid::from_raw).map_or(Ok(None), |pid| unless_gone(Self::open(pid)))
    }

    fn open(pid: Pid) -> io::Result<Self> {
        let pidfd = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` keeps the same descriptor open until it is dropped.
        Ok(Self { pid, pidfd: unsafe { AsyncFd::register(pidfd) }?, status: OnceLock::new() })
    }

    pub fn pid(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    pub fn identity(&self) -> io::Result<ProcessIdentity> {
        let stat = fs::read(self.proc_file("stat"))?;
        let start_time = stat_field(&stat, START_TIME).ok_or(ErrorKind::InvalidData)?;
        Ok(ProcessIdentity { boot: boot_id()?, pid: self.pid(), start_time })
    }

    /// The path `/proc/PID/name`.
    pub fn proc_file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid()).into()
    }

    /// Connects to `socket` as soon as this process listens there. Fails if the process exits first.
    pub async fn connect(&self, socket: &Path) -> io::Result<UnixStream> {
        loop {
            if let Some(stream) = unless_gone(connect(socket).await)? {
                return Ok(stream);
            }
            if tokio::time::timeout(Duration::from_millis(1), self.exited()).await.is_ok() {
                return Err(io::Error::other("it exited"));
            }
        }
    }

    /// Waits for the process to exit, and reaps it if it is our child. Otherwise its status may be unknown.
    pub async fn exited(&self) -> Option<ExitStatus> {
        let _ = self.pidfd.readable().await;
        *self.status.get_or_init(|| self.reap().or_else(|| self.status_of_non_child()))
    }

    pub fn has_exited(&self) -> bool {
        let mut pidfd = [PollFd::new(&self.pidfd, PollFlags::IN)];
        rustix::event::poll(&mut pidfd, Some(&Timespec::default())) == Ok(1)
    }

    /// Sends SIGKILL, and does not wait.
    pub fn start_kill(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.pidfd, Signal::KILL);
    }

    /// Sends SIGKILL, and waits until the process has exited and so released its files and namespaces.
    pub async fn kill(&self) {
        self.start_kill();
        self.exited().await;
    }

    fn reap(&self) -> Option<ExitStatus> {
        let end = waitid(WaitId::PidFd(self.pidfd.as_fd()), WaitIdOptions::EXITED).ok()??;
        end.terminating_signal().or(end.exit_status().map(|code| code << 8)).map(ExitStatus::from_raw)
    }

    /// `/proc` shows a zombie's status. Once its parent has reaped it, only Linux 6.15 and later still know that.
    fn status_of_non_child(&self) -> Option<ExitStatus> {
        let stat = fs::read(self.proc_file("stat")).unwrap_or_default();
        if stat_field(&stat, STATE) == Some('Z') {
            return stat_field(&stat, EXIT_CODE).map(ExitStatus::from_raw);
        }
        // SAFETY: `pidfd_info` holds only integers, so zeros are valid.
        let mut info: libc::pidfd_info = unsafe { std::mem::zeroed() };
        info.mask = libc::PIDFD_INFO_EXIT.into();
        // SAFETY: `info` is of the type that this request takes, and outlives the call.
        let result = unsafe { libc::ioctl(self.pidfd.as_raw_fd(), libc::PIDFD_GET_INFO, &raw mut info) };
        let is_known = result == 0 && info.mask & u64::from(libc::PIDFD_INFO_EXIT) != 0;
        is_known.then(|| ExitStatus::from_raw(info.exit_code))
    }
}

/// Starts `command` in a process group of its own, so that a terminal's Ctrl-C does not reach it.
pub fn start(command: &mut Command) -> io::Result<Child> {
    let program = command.get_program().display().to_string();
    let child = command.process_group(0).spawn();
    child.map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))
}

/// Turns the errors that mean "the process has died" into `None`. EINVAL means that its PID has gone to a thread.
fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    const GONE: [i32; 5] = [libc::ENOENT, libc::ESRCH, libc::EINVAL, libc::ECONNREFUSED, libc::ECONNRESET];
    match outcome {
        Err(error) if error.raw_os_error().is_some_and(|code| GONE.contains(&code)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Sends the command's output to a new file, `log`, and gives it no input.
pub fn log_to(command: &mut Command, log: &Path) -> io::Result<()> {
    File::create(log)?;
    // The file is opened for appending, because the program may open it a second time itself.
    let log = File::options().append(true).open(log)?;
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    Ok(())
}

/// The end of a process's log, for an error message.
pub fn log_tail(log: &Path) -> String {
    let bytes = fs::read(log).unwrap_or_default();
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(1500)..]).trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::listen;

    #[tokio::test]
    async fn a_listener_is_found_at_any_depth() {
        let root = tempfile::tempdir().unwrap();
        let directory = root.path().join("d".repeat(200));
        std::fs::create_dir(&directory).unwrap();
        let socket = directory.join("socket");

        let listener = listen(&socket).unwrap();
        assert_eq!(Process::listening_on(&socket).await.unwrap().unwrap().pid, rustix::process::getpid());
        drop(listener);
        assert!(Process::listening_on(&directory.join("other")).await.unwrap().is_none());
    }

    /// A child holds copies of all tests' descriptors until it has executed its program.
    static SPAWNING: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());

    #[test]
    fn a_listener_that_dies_under_a_caller_is_not_found() {
        let _alone = SPAWNING.blocking_lock();
        let root = tempfile::tempdir().unwrap();
        let (socket, runtime) =
            (root.path().join("socket"), tokio::runtime::Builder::new_current_thread().enable_io().build());
        let listener = listen(&socket).unwrap();
        let both = async { tokio::join!(biased; Process::listening_on(&socket), async { drop(listener) }).0 };
        assert!(runtime.unwrap().block_on(both).unwrap().is_none());
    }

    #[tokio::test]
    async fn waiting_for_a_socket_ends_with_the_process() {
        let _alone = SPAWNING.lock().await;
        let root = tempfile::tempdir().unwrap();
        let process = Process::spawn(&mut Command::new("true")).unwrap();
        assert!(process.connect(&root.path().join("socket")).await.is_err());
        assert!(!process.proc_file("").exists(), "it was reaped");
    }

    #[tokio::test]
    async fn a_process_is_found_by_its_identity_or_its_variable_and_by_nothing_like_them() {
        let _alone = SPAWNING.lock().await;
        let mark = std::process::id().to_string();
        let process =
            Process::spawn(Command::new("sleep").arg("600").env_clear().env("MARK", &mark)).unwrap();
        let identity = process.identity().unwrap();
        let later = ProcessIdentity { start_time: identity.start_time + 1, ..identity.clone() };
        assert!(Process::find(&later).unwrap().is_none());
        assert!(Process::find_by_variable("MARK", &mark[1..]).unwrap().is_none());
        while Process::find_by_variable("MARK", &mark).unwrap().is_none() {}

        let again = Process::find(&identity).unwrap().unwrap();
        again.start_kill();
        drop(again.pidfd.readable().await);
        assert_eq!(again.status_of_non_child().and_then(|status| status.signal()), Some(libc::SIGKILL));
        assert_eq!(process.exited().await.and_then(|status| status.signal()), Some(libc::SIGKILL));
        assert!(Process::find(&identity).unwrap().is_none());
    }
}
