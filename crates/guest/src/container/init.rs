//! The PID 1 of a container that asks for an init. It passes signals on to its one child, and reaps orphans.

use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::process::{Command, exit};
use std::{env, io};

use rustix::process::{Pid, Signal, WaitOptions};

/// The name that it has under Docker. It is this program, and no file of the image's.
pub(super) const NAME: &str = "/sbin/docker-init";

pub(crate) fn is_called() -> bool {
    env::args_os().next().is_some_and(|name| name == NAME)
}

pub(crate) fn main() -> ! {
    let _ = rustix::thread::set_name(c"docker-init");
    let mut signals = MaybeUninit::uninit();
    // SAFETY: the first call initializes the set, which the second only reads.
    let signals = unsafe {
        libc::sigfillset(signals.as_mut_ptr());
        libc::sigprocmask(libc::SIG_SETMASK, signals.as_ptr(), std::ptr::null_mut());
        signals.assume_init()
    };
    let child = start_child().unwrap_or_else(|error| {
        eprintln!(
            "docker-init: exec {} failed: {error}",
            env::args_os().nth(2).unwrap_or_default().display()
        );
        exit(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
    });
    loop {
        // SAFETY: the call only reads the set.
        let number = unsafe { libc::sigwaitinfo(&raw const signals, std::ptr::null_mut()) };
        if number > 0 && number != libc::SIGCHLD {
            // SAFETY: the signal goes to another process, so it cannot disturb this one's libc.
            let _ = rustix::process::kill_process(child, unsafe { Signal::from_raw_unchecked(number) });
        }
        while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
            if pid == child {
                exit(
                    status
                        .exit_status()
                        .or(status.terminating_signal().map(|signal| 128 + signal))
                        .unwrap_or(1),
                );
            }
        }
    }
}

/// The child leads a process group, which gets the terminal if there is one.
fn start_child() -> io::Result<Pid> {
    let mut arguments = env::args_os().skip(2);
    let mut command = Command::new(arguments.next().unwrap_or_default());
    let in_child = || {
        let _ = rustix::termios::tcsetpgrp(rustix::stdio::stdin(), rustix::process::getpid());
        let mut none = MaybeUninit::uninit();
        // SAFETY: the first call initializes the set, which the second only reads.
        unsafe {
            libc::sigemptyset(none.as_mut_ptr());
            libc::sigprocmask(libc::SIG_SETMASK, none.as_ptr(), std::ptr::null_mut());
        }
        Ok(())
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor locks.
    unsafe { command.args(arguments).process_group(0).pre_exec(in_child) };
    command.spawn().map(|child| Pid::from_child(&child))
}
