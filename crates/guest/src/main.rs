//! PID 1 of every sandbox, and the agent that E2B's clients talk to.
//!
//! It needs nothing from the image: no shell, no libc and no account.

mod account;
mod activity;
mod additions;
mod boot;
mod build;
mod disk;
mod docker;
mod export;
mod files;
mod installed;
mod journal;
mod modules;
mod names;
mod overlay;
mod process;
mod reclaim;
mod root;
mod rpc;
mod server;
mod sudo;
mod survey;
mod tunnel;
mod usage;
mod wake;

use std::io;

fn main() -> io::Result<()> {
    // First, because that copy is set-user-ID, and must do nothing else whatever it is called.
    if sudo::is_called() {
        sudo::main();
    }
    if modules::is_called() {
        return modules::main();
    }
    if !rustix::process::getpid().is_init() {
        return Err(io::Error::other(
            "this program is a guest's PID 1; it would reconfigure any other machine",
        ));
    }
    boot::prepare()?;
    // One thread spawns and reaps, so no exit can be collected before its process is on record.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(server::serve())
}

/// Says which step failed.
trait Context<T> {
    fn context(self, step: impl std::fmt::Display) -> io::Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, step: impl std::fmt::Display) -> io::Result<T> {
        self.map_err(Into::into).map_err(|error| io::Error::new(error.kind(), format!("{step}: {error}")))
    }
}

fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("a panic aborts, so no lock is poisoned")
}

/// For what no path leads to from the sandbox's root.
fn path_of(descriptor: &impl std::os::fd::AsRawFd) -> std::path::PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

fn shell() -> &'static str {
    if std::path::Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

fn since_epoch() -> std::time::Duration {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default()
}
