//! The signals that stop and reload the server. One that comes during a reload waits for the next program.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use futures_util::FutureExt;
use futures_util::future::select_all;
use libc::{SIGHUP, SIGINT, SIGTERM, c_int};
use tokio::signal::unix::{Signal, signal};

/// A stop comes before a reload.
const HEARD: [c_int; 3] = [SIGTERM, SIGINT, SIGHUP];

pub(crate) struct Signals(Vec<Signal>);

impl Signals {
    /// From here on a signal waits until there is an orderly way to stop. Call it before there are other threads,
    /// which would inherit the block that [`Self::reexecute`] leaves.
    pub(crate) fn listen() -> io::Result<Self> {
        // The handlers outlive it, and any later runtime delivers what they have caught.
        let runtime = tokio::runtime::Builder::new_current_thread().enable_io().build()?;
        let _entered = runtime.enter();
        let signals = HEARD.into_iter().map(|number| signal(number.into())).collect::<io::Result<_>>()?;
        change_mask(libc::SIG_UNBLOCK);
        Ok(Self(signals))
    }

    /// Returns once the server is to stop, or to reload as `program`.
    pub(super) async fn next(&mut self, program: &Path) -> Wish {
        loop {
            let (_, which, _) = select_all(self.0.iter_mut().map(|signal| signal.recv().boxed())).await;
            if HEARD[which] != SIGHUP {
                return Wish::Stop;
            }
            // A server that failed to start would leave its sandboxes with none.
            match tokio::task::block_in_place(|| again(program).arg("--check").output()) {
                Ok(check) if check.status.success() => return Wish::Reload,
                Ok(check) => {
                    tracing::error!("not reloading: {}", String::from_utf8_lossy(&check.stderr).trim())
                }
                Err(error) => tracing::error!("not reloading: cannot run {}: {error}", program.display()),
            }
        }
    }

    pub(super) fn reexecute(mut self, program: &Path) -> anyhow::Error {
        change_mask(libc::SIG_BLOCK);
        for (signal, number) in self.0.iter_mut().zip(HEARD) {
            if signal.recv().now_or_never().is_some() {
                // SAFETY: it takes no pointer. The signal is blocked, and so stays pending through the exec.
                unsafe { libc::raise(number) };
            }
        }
        anyhow::Error::new(again(program).exec()).context(format!("cannot run {} again", program.display()))
    }
}

pub(super) enum Wish {
    Stop,
    Reload,
}

fn again(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1));
    command
}

/// Of this thread.
fn change_mask(how: c_int) {
    let mut set = MaybeUninit::uninit();
    // SAFETY: `sigemptyset` initializes the set before the others read it, and the old mask may be null.
    unsafe {
        libc::sigemptyset(set.as_mut_ptr());
        for number in HEARD {
            libc::sigaddset(set.as_mut_ptr(), number);
        }
        libc::pthread_sigmask(how, set.as_ptr(), std::ptr::null_mut());
    }
}
