//! Starting a process with its user, directory, environment and streams.

use std::ffi::CString;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use aenv_guest_protocol::environment::Variables;
use aenv_guest_protocol::process::{Size, Start};
use aenv_guest_protocol::redact;
use aenv_guest_protocol::{DEFAULT_PATH, environment, service};
use rustix::process::{Gid, Pid, Uid};
use rustix::pty::OpenptFlags;
use rustix::termios::Winsize;
use tokio::net::unix::pipe::{Receiver, Sender};

use super::backlog::Channel;
use super::limits::Enforcer;
use super::login;
use crate::account::Account;
use crate::caller::Caller;
use crate::names::HOSTNAME;
use crate::rpc::{Error, Result};
use crate::setup::CurrentSetup;
use crate::{init, os};

pub(crate) type Outputs = Vec<(Receiver, Channel)>;

/// The agent's ends of a process's standard streams.
pub(crate) struct Streams {
    pub(super) input: Option<Sender>,
    pub(super) outputs: Outputs,
    pub(super) terminal: Option<OwnedFd>,
}

/// Also returns the variables that were set for the process, which leaves out the defaults.
pub(super) fn launch(
    request: &Start,
    caller: &Caller,
    env: &Variables,
    setup: &CurrentSetup,
    enforcer: &Enforcer,
) -> Result<(Pid, Streams, Variables)> {
    let run = caller.service.as_ref().map(|service| service.running_service()).transpose()?;
    let of_service = run.iter().flat_map(|run| run.variables());
    let mut secrets: Variables = of_service.collect();
    let of_all = secrets.clone().into_iter().chain(env.clone()).collect();
    let (mut command, streams, directory) =
        caller.files.enter(|| prepare(request, caller, &of_all, setup))?;
    let program = command.get_program().display().to_string();
    let finish = |command: &mut Command| {
        enforcer.confine(command)?;
        become_account(command, &caller.account, &directory, request.pty.is_some())
    };
    let child = match run {
        Some(run) => run.spawn(command, finish),
        None => finish(&mut command).and_then(|()| command.spawn()),
    };
    let child =
        child.map_err(|error| Error::invalid(format!("cannot run {program} in the sandbox: {error}")))?;
    redact::include(&mut secrets, env.iter().chain(&request.process.envs));
    secrets.remove(service::VARIABLE);
    Ok((Pid::from_child(&child), streams, secrets))
}

/// Also returns the directory to run in.
fn prepare(
    request: &Start,
    caller: &Caller,
    env: &Variables,
    setup: &CurrentSetup,
) -> Result<(Command, Streams, PathBuf)> {
    let config = &request.process;
    let account = &caller.account;
    let directory = caller.resolve(config.cwd.as_deref().unwrap_or_default());
    if !directory.is_dir() {
        return Err(Error::invalid(format!("cwd '{}' does not exist", directory.display())));
    }
    // The SDKs always ask for bash.
    let program = if config.cmd == "/bin/bash" { os::shell() } else { &config.cmd };
    let (args, mut env) = arguments_and_variables(request, account, env)?;
    env.remove(service::VARIABLE);
    setup.add_trust(&mut env)?;
    let argv = std::iter::once(program).chain(args.iter().map(String::as_str));
    environment::check_command(argv, &env).map_err(Error::invalid)?;
    let mut command = Command::new(program);
    command.args(args).env_clear().envs(env);
    init::expose_to_oom_killer(&mut command);
    let streams = match request.pty {
        Some(pty) => attach_terminal(&mut command, account, pty.size)?,
        None => attach_pipes(&mut command, account, request.stdin != Some(false))?,
    };
    Ok((command, streams, directory))
}

/// The command's variables override the sandbox's, which override the defaults.
fn arguments_and_variables(
    Start { process, pty, .. }: &Start,
    account: &Account,
    of_sandbox: &Variables,
) -> Result<(Vec<String>, Variables)> {
    for (name, value) in &process.envs {
        environment::check_variable(name, value).map_err(Error::invalid)?;
    }
    let mut args = process.args.clone();
    let mut env: Variables = of_sandbox.clone().into_iter().chain(process.envs.clone()).collect();
    let home = account.home.to_string_lossy();
    let mut defaults = vec![("PATH", DEFAULT_PATH), ("HOME", &home), ("HOSTNAME", HOSTNAME)];
    defaults.extend(pty.map(|_| ("TERM", "xterm")));
    if login::is_login_shell(process) {
        login::keep_path(&mut args, &mut env);
        defaults.extend([("USER", account.name.as_str()), ("LOGNAME", &account.name)]);
    }
    for (name, value) in defaults {
        env.entry(name.into()).or_insert_with(|| value.into());
    }
    Ok((args, env))
}

pub(crate) fn attach_pipes(
    command: &mut Command,
    account: &Account,
    with_input: bool,
) -> io::Result<Streams> {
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
    let outputs = vec![
        (Receiver::from_owned_fd(stdout.0)?, Channel::Stdout),
        (Receiver::from_owned_fd(stderr.0)?, Channel::Stderr),
    ];
    Ok(Streams { input: stdin.1.map(Sender::from_owned_fd).transpose()?, outputs, terminal: None })
}

pub(crate) fn attach_terminal(command: &mut Command, account: &Account, size: Size) -> io::Result<Streams> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&master)?;
    rustix::io::ioctl_fionbio(&master, true)?;
    resize(&master, size)?;
    let terminal = rustix::pty::ioctl_tiocgptpeer(&master, flags)?;
    std::os::unix::fs::fchown(&terminal, Some(account.uid), None)?;
    command.stdin(terminal.try_clone()?).stdout(terminal.try_clone()?).stderr(terminal);
    let input = Sender::from_owned_fd_unchecked(master.try_clone()?)?;
    let output = Receiver::from_owned_fd_unchecked(master.try_clone()?)?;
    Ok(Streams { input: Some(input), outputs: vec![(output, Channel::Pty)], terminal: Some(master) })
}

pub(super) fn resize(terminal: &OwnedFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}

/// Gives the process a session of its own, so that a signal can reach its children too.
pub(crate) fn become_account(
    command: &mut Command,
    account: &Account,
    cwd: &Path,
    has_tty: bool,
) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let groups: Vec<Gid> = account.groups.iter().copied().map(Gid::from_raw).collect();
    let cwd = CString::new(cwd.as_os_str().as_bytes())?;
    let stdin = io::stdin();
    let in_child = move || {
        rustix::process::setsid()?;
        if has_tty {
            rustix::process::ioctl_tiocsctty(stdin.as_fd())?;
        }
        rustix::process::chdir(cwd.as_c_str())?;
        // A link to /proc/self/fd could lead a service's process into a directory that the agent has open.
        let mut reached = [0u8; 4096];
        // SAFETY: the call writes no more than the buffer's length.
        os::check(unsafe { libc::syscall(libc::SYS_getcwd, reached.as_mut_ptr(), reached.len()) })?;
        if reached[0] != b'/' {
            return Err(io::ErrorKind::NotFound.into());
        }
        rustix::thread::set_thread_groups(&groups)?;
        rustix::thread::set_thread_gid(gid)?;
        Ok(rustix::thread::set_thread_uid(uid)?)
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.pre_exec(in_child) };
    Ok(())
}
