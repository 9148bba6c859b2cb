//! Starting a process with its user, directory, environment and streams.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use aenv_guest_protocol::process::{Size, Start};
use aenv_guest_protocol::{DEFAULT_PATH, environment};
use rustix::process::{Gid, Pid, Uid};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::net::unix::pipe::{Receiver, Sender};

use super::backlog::Channel;
use crate::account::Account;
use crate::caller::Caller;
use crate::os;
use crate::rpc::{Error, Result};

pub(super) type OutputStream = (Receiver, Channel);

pub(super) struct Launched {
    pub(super) pid: Pid,
    pub(super) input: Option<Sender>,
    pub(super) outputs: Vec<OutputStream>,
    pub(super) terminal: Option<OwnedFd>,
}

pub(super) fn launch(request: &Start, caller: &Caller, env: &BTreeMap<String, String>) -> Result<Launched> {
    let config = &request.process;
    let account = &caller.account;
    let directory = caller.resolve(config.cwd.as_deref().unwrap_or_default());
    if !directory.is_dir() {
        return Err(Error::invalid(format!("cwd '{}' does not exist", directory.display())));
    }
    // The SDKs always ask for bash.
    let program = if config.cmd == "/bin/bash" { os::shell() } else { &config.cmd };
    let env = variables(account, env, &config.envs)?;
    let argv = std::iter::once(program).chain(config.args.iter().map(String::as_str));
    environment::check_command(argv, &env).map_err(Error::invalid)?;
    let mut command = Command::new(program);
    command.args(&config.args).env_clear().envs(env);

    let (input, outputs, terminal) = match request.pty {
        Some(pty) => {
            let master = attach_terminal(&mut command, account, pty.size)?;
            let (input, output) = (master.try_clone()?, master.try_clone()?);
            let output = (Receiver::from_owned_fd_unchecked(output)?, Channel::Pty);
            (Some(Sender::from_owned_fd_unchecked(input)?), vec![output], Some(master))
        }
        None => {
            let (input, outputs) = attach_pipes(&mut command, account, request.stdin != Some(false))?;
            (input, outputs, None)
        }
    };
    become_account(&mut command, account, &directory, terminal.is_some())?;
    let child = command
        .spawn()
        .map_err(|error| Error::invalid(format!("cannot run {program} in the sandbox: {error}")))?;
    Ok(Launched { pid: Pid::from_child(&child), input, outputs, terminal })
}

/// The command's variables override the sandbox's, which override the account's.
fn variables(
    account: &Account,
    of_sandbox: &BTreeMap<String, String>,
    own: &BTreeMap<String, String>,
) -> Result<BTreeMap<String, String>> {
    for (name, value) in own {
        environment::check_variable(name, value).map_err(Error::invalid)?;
    }
    let home = account.home.to_string_lossy();
    let usual =
        [("PATH", DEFAULT_PATH), ("HOME", &home), ("USER", &account.name), ("LOGNAME", &account.name)];
    let mut all = BTreeMap::from(usual.map(|(name, value)| (name.into(), value.into())));
    all.extend(of_sandbox.clone());
    all.extend(own.clone());
    Ok(all)
}

fn attach_pipes(
    command: &mut Command,
    account: &Account,
    with_input: bool,
) -> io::Result<(Option<Sender>, Vec<OutputStream>)> {
    let pipe = || {
        let (reader, writer) = io::pipe()?;
        // Opening /dev/stdout checks the pipe's owner.
        std::os::unix::fs::fchown(&reader, Some(account.uid), Some(account.gid))?;
        io::Result::Ok((OwnedFd::from(reader), OwnedFd::from(writer)))
    };
    let stdin = with_input.then(pipe).transpose()?.unzip();
    let stdout = pipe()?;
    let stderr = pipe()?;
    command.stdin(stdin.0.map_or(Stdio::null(), Stdio::from)).stdout(stdout.1).stderr(stderr.1);
    let outputs = [
        (Receiver::from_owned_fd(stdout.0)?, Channel::Stdout),
        (Receiver::from_owned_fd(stderr.0)?, Channel::Stderr),
    ];
    Ok((stdin.1.map(Sender::from_owned_fd).transpose()?, outputs.into()))
}

/// Returns the master end.
fn attach_terminal(command: &mut Command, account: &Account, size: Size) -> io::Result<OwnedFd> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    resize(&master, size)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    std::os::unix::fs::fchown(&terminal, Some(account.uid), None)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    Ok(master)
}

pub(super) fn resize(terminal: &OwnedFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

/// Gives the process a session of its own, so that a signal can reach its children too.
fn become_account(
    command: &mut Command,
    account: &Account,
    directory: &Path,
    on_terminal: bool,
) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let groups: Vec<Gid> = account.groups.iter().copied().map(Gid::from_raw).collect();
    let directory = CString::new(directory.as_os_str().as_bytes())?;
    let stdin = io::stdin();
    let in_child = move || {
        rustix::process::setsid()?;
        if on_terminal {
            rustix::process::ioctl_tiocsctty(stdin.as_fd())?;
        }
        rustix::process::chdir(directory.as_c_str())?;
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(gid)?;
        Ok(rustix::thread::set_thread_uid(uid)?)
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
    Ok(())
}
