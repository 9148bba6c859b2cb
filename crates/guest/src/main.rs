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
mod changes;
mod control;
mod disk;
mod docker;
mod error;
mod export;
mod files;
mod inspect;
mod installed;
mod journal;
mod listener;
mod modules;
mod names;
mod os;
mod overlay;
mod process;
mod reclaim;
mod root;
mod rpc;
mod server;
mod sudo;
mod tunnel;
mod usage;
mod wake;
mod xattr;

use std::io;

fn main() -> io::Result<()> {
    // This check comes first because the `sudo` copy is set-user-ID, and must do nothing else under any name.
    if sudo::is_called() {
        sudo::main();
    }
    if modules::is_called() {
        return modules::main();
    }
    if !rustix::process::getpid().is_init() {
        let message = "this program is a guest's PID 1; it would reconfigure any other machine";
        return Err(io::Error::other(message));
    }
    boot::prepare()?;
    // A single thread both spawns and reaps, so a process cannot be reaped before it has been recorded.
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(server::serve())
}
