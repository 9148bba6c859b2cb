//! The signals that stop and reload the server. The supervisor keeps them blocked and takes them one by one.
//! A worker inherits the block, so none can kill it before it has its handlers.

use std::io;
use std::mem::MaybeUninit;
use std::ptr::null_mut;

use libc::{SIGCHLD, SIGHUP, SIGINT, SIGTERM, SIGUSR1, c_int, sigset_t};
use tokio::signal::unix::{Signal, SignalKind, signal};

const SUPERVISED: [c_int; 5] = [SIGTERM, SIGINT, SIGHUP, SIGUSR1, SIGCHLD];

pub(super) fn block() {
    change_mask(libc::SIG_BLOCK);
}

pub(super) fn wait() -> c_int {
    let mut number = 0;
    // SAFETY: both pointers are valid for the call.
    unsafe { libc::sigwait(&set_of(&SUPERVISED), &raw mut number) };
    number
}

pub(super) fn take_pending(number: c_int) -> bool {
    let at_once = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the set and the timeout are valid for the call, and the signal's details may be null.
    unsafe { libc::sigtimedwait(&set_of(&[number]), null_mut(), &raw const at_once) == number }
}

/// The signals that tell a worker to stop. One that comes early is kept until the worker can stop in an orderly way.
pub(super) struct Stop([Signal; 2]);

impl Stop {
    /// Installs the handlers. Call this before starting other threads, which would inherit the blocked signals.
    pub(super) fn listen() -> io::Result<Self> {
        // The handlers outlive this runtime, and any later runtime delivers the signals that they have caught.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _entered = runtime.enter();
        // `pkill -HUP aenv` reaches the workers too, and only the supervisor acts on it.
        drop(signal(SignalKind::hangup())?);
        let stop = Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]);
        change_mask(libc::SIG_UNBLOCK);
        Ok(stop)
    }

    pub(super) async fn received(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}

/// Blocks or unblocks the supervised signals in this thread.
fn change_mask(how: c_int) {
    // SAFETY: the set is valid for the call, and the old mask may be null.
    unsafe { libc::pthread_sigmask(how, &set_of(&SUPERVISED), null_mut()) };
}

fn set_of(numbers: &[c_int]) -> sigset_t {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set before anything reads it.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for number in numbers {
            libc::sigaddset(set.as_mut_ptr(), *number);
        }
        set.assume_init()
    }
}
