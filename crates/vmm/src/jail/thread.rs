//! Changing the namespaces, credentials and signal mask of one thread, without affecting the rest of the server.

use std::io;

use rustix::process::{Gid, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

/// Runs `work` in a new thread that has its own root, working directory and umask.
pub(super) fn in_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let work = || {
        unshare(UnshareFlags::FS)?;
        rustix::process::umask(rustix::fs::Mode::empty());
        work()
    };
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().name("jailer".into()).spawn_scoped(scope, work)?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

pub(super) fn unshare(what: UnshareFlags) -> io::Result<()> {
    assert!(!what.contains(UnshareFlags::FILES));
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    Ok(unsafe { thread::unshare_unsafe(what) }?)
}

/// Switches to the user and group `number`, with no capabilities and no way to gain any.
pub(super) fn become_user(number: u32) -> io::Result<()> {
    let (user, group) = (Uid::from_raw(number), Gid::from_raw(number));
    let none = CapabilitySet::empty();
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // This kernel has no further capabilities.
            Err(rustix::io::Errno::INVAL) => break,
            outcome => outcome?,
        }
    }
    thread::set_thread_groups(&[])?;
    thread::set_thread_res_gid(group, group, group)?;
    thread::set_thread_res_uid(user, user, user)?;
    thread::set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?;
    Ok(thread::set_no_new_privs(true)?)
}

/// On these signals QEMU would exit successfully, which looks as if the guest had shut down.
pub(super) fn block_termination_signals() {
    // SAFETY: zeros are an empty set, which outlives the calls, and the mask is this thread's alone.
    unsafe {
        let mut signals = std::mem::zeroed();
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            libc::sigaddset(&raw mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
    }
}
