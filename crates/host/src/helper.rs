//! Helper processes that outlive the server, and the sockets by which a later server finds them again.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus};
use std::sync::OnceLock;
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::io::unix::AsyncFd;
use tokio::net::UnixStream;

/// A process, held by a descriptor so that its number cannot come to mean another. Dropping this leaves it running.
pub struct Process {
    pub(crate) pid: Pid,
    pub(crate) handle: AsyncFd<OwnedFd>,
    status: OnceLock<Option<ExitStatus>>,
}

impl Process {
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        Self::of(start(command)?)
    }

    pub fn of(mut child: Child) -> io::Result<Self> {
        Self::open(Pid::from_child(&child)).inspect_err(|_| {
            let _ = child.kill().and_then(|()| child.wait());
        })
    }

    /// The process that listens on `socket`, if any does.
    pub async fn listening_on(socket: &Path) -> io::Result<Option<Self>> {
        let Some(stream) = try_connect(socket).await? else { return Ok(None) };
        stream.peer_cred()?.pid().and_then(Pid::from_raw).map_or(Ok(None), |pid| unless_gone(Self::open(pid)))
    }

    pub(crate) fn open(pid: Pid) -> io::Result<Self> {
        let handle = rustix::process::pidfd_open(pid, PidfdFlags::empty())?;
        // SAFETY: an `OwnedFd` stays open and the same until it is dropped.
        Ok(Self { pid, handle: unsafe { AsyncFd::register(handle) }?, status: OnceLock::new() })
    }

    /// This process's file `name` under `/proc`.
    pub fn proc_file(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.pid.as_raw_nonzero()).into()
    }

    /// Connects to `socket` as soon as this process listens there.
    pub async fn connect(&self, socket: &Path) -> io::Result<UnixStream> {
        loop {
            if let Some(stream) = try_connect(socket).await? {
                return Ok(stream);
            }
            if tokio::time::timeout(Duration::from_millis(1), self.exited()).await.is_ok() {
                return Err(io::Error::other("it exited"));
            }
        }
    }

    /// Also reaps a child of ours. Of an adopted process the status may be unknown.
    pub async fn exited(&self) -> Option<ExitStatus> {
        let _ = self.handle.readable().await;
        let reap = || {
            let end =
                rustix::process::waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED).ok()??;
            end.terminating_signal().or(end.exit_status().map(|code| code << 8)).map(ExitStatus::from_raw)
        };
        *self.status.get_or_init(|| reap().or_else(|| self.status_of_stranger()))
    }

    pub fn has_exited(&self) -> bool {
        let mut handle = [PollFd::new(&self.handle, PollFlags::IN)];
        rustix::event::poll(&mut handle, Some(&Timespec::default())) == Ok(1)
    }

    pub fn number(&self) -> i32 {
        self.pid.as_raw_pid()
    }

    /// Kills it, and does not wait.
    pub fn doom(&self) {
        let _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
    }

    /// Returns once the process is gone, and with it its hold on files and namespaces.
    pub async fn kill(&self) {
        self.doom();
        self.exited().await;
    }
}

/// Starts `command` in a process group of its own, which a terminal's Ctrl-C misses.
pub fn start(command: &mut Command) -> io::Result<Child> {
    let program = command.get_program().display().to_string();
    let child = command.process_group(0).spawn();
    child.map_err(|error| io::Error::new(error.kind(), format!("cannot run {program}: {error}")))
}

pub async fn connect(socket: &Path) -> io::Result<UnixStream> {
    let (_directory, short) = shorten(socket)?;
    UnixStream::connect(short).await
}

pub fn connect_blocking(socket: &Path) -> io::Result<std::os::unix::net::UnixStream> {
    let (_directory, short) = shorten(socket)?;
    std::os::unix::net::UnixStream::connect(short)
}

/// Listens on `socket`, in place of whatever a dead process left there.
pub fn listen(socket: &Path) -> io::Result<UnixListener> {
    let (_directory, short) = shorten(socket)?;
    let _ = std::fs::remove_file(&short);
    UnixListener::bind(short)
}

async fn try_connect(socket: &Path) -> io::Result<Option<UnixStream>> {
    unless_gone(connect(socket).await)
}

/// A process may die at any point of being looked for. Its number may even have gone to a thread.
pub(crate) fn unless_gone<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    const GONE: [i32; 5] = [libc::ENOENT, libc::ESRCH, libc::EINVAL, libc::ECONNREFUSED, libc::ECONNRESET];
    match outcome {
        Err(error) if error.raw_os_error().is_some_and(|code| GONE.contains(&code)) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A socket's address holds only 107 bytes. This reaches any path through its open directory.
fn shorten(socket: &Path) -> io::Result<(File, PathBuf)> {
    let (parent, name) = socket.parent().zip(socket.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let directory = File::open(parent)?;
    let short = Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name);
    Ok((directory, short))
}

/// Sends the command's output to a new file, `log`, and gives it no input.
pub fn log_to(command: &mut Command, log: &Path) -> io::Result<()> {
    File::create(log)?;
    // Appending, because the program may open the file again itself.
    let log = File::options().append(true).open(log)?;
    command.stdin(std::process::Stdio::null()).stdout(log.try_clone()?).stderr(log);
    Ok(())
}

/// The end of a helper's log, to say why it failed.
pub fn last_words(log: &Path) -> String {
    let bytes = std::fs::read(log).unwrap_or_default();
    String::from_utf8_lossy(&bytes[bytes.len().saturating_sub(1500)..]).trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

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

    #[test]
    fn a_listener_that_dies_under_a_caller_is_not_found() {
        let root = tempfile::tempdir().unwrap();
        let (socket, runtime) =
            (root.path().join("socket"), tokio::runtime::Builder::new_current_thread().enable_io().build());
        let listener = listen(&socket).unwrap();
        let both = async { tokio::join!(biased; Process::listening_on(&socket), async { drop(listener) }).0 };
        assert!(runtime.unwrap().block_on(both).unwrap().is_none());
    }

    #[tokio::test]
    async fn waiting_for_a_socket_ends_with_the_process() {
        let root = tempfile::tempdir().unwrap();
        let process = Process::spawn(&mut Command::new("true")).unwrap();
        assert!(process.connect(&root.path().join("socket")).await.is_err());
        assert!(!process.proc_file("").exists(), "it was reaped");
    }
}
