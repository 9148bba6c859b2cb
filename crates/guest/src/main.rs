//! PID 1 of every sandbox, and the agent that E2B's clients talk to.
//!
//! It needs nothing from the image: no shell, no libc and no account.

mod account;
mod activity;
mod additions;
mod agent;
mod boot;
mod build;
mod caller;
mod cgroup;
mod changes;
mod container;
mod control;
mod disk;
mod docker;
mod edit;
mod error;
mod export;
mod files;
mod images;
mod init;
mod inspect;
mod installed;
mod journal;
mod listener;
mod modules;
mod mount_namespace;
mod names;
mod network;
mod oom;
mod os;
mod overlay;
mod process;
mod procfs;
mod reclaim;
mod root;
mod rpc;
mod server;
mod setup;
mod sudo;
mod tunnel;
mod usage;
mod wake;
mod xattr;

use std::io;
use std::time::Duration;

/// A thread that waits for more work has a timer, which would pass for one of the task's.
const THREAD_KEEP_ALIVE: Duration = Duration::from_millis(300);

fn main() -> io::Result<()> {
    // This check comes first because the `sudo` copy is set-user-ID, and must do nothing else under any name.
    if sudo::is_called() {
        sudo::main();
    }
    if container::init::is_called() {
        container::init::main();
    }
    if modules::is_called() {
        return modules::main();
    }
    if !rustix::process::getpid().is_init() {
        let message = "this program is a guest's PID 1; it would reconfigure any other machine";
        return Err(io::Error::other(message));
    }
    init::become_agent()?;
    let listener = boot::prepare()?;
    // A single thread both spawns and reaps, so a process cannot be reaped before it has been recorded.
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().thread_keep_alive(THREAD_KEEP_ALIVE).build()?.block_on(server::serve(listener))
}
