//! What a VMM is confined to, in case its guest takes it over.
//!
//! Namespaces, credentials and seccomp filters belong to a thread, and a child inherits them. So a thread of the server
//! confines itself, starts the VMM and ends. Nothing runs between a fork and an exec.

mod cgroup;
mod root;
mod seccomp;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use aenv_net::Namespace;
use anyhow::{Context, Result};
use rustix::process::{Gid, Pid, Resource, Rlimit, Uid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, UnshareFlags};

pub(crate) use self::cgroup::Group;
use self::cgroup::Groups;
pub use self::cgroup::check as check_cgroups;
pub(crate) use self::root::{CELL, Loan, lend};
use self::seccomp::Filters;
use crate::{Size, Vmm};

const MAX_FILES: u64 = 2048;

pub struct Jail {
    /// A mount namespace, which each VMM gets a copy of.
    root: File,
    filters: Filters,
    groups: Option<Groups>,
}

impl Jail {
    /// `name` tells this server's control groups from others'. `scratch` is any directory.
    pub fn new(vmm: &dyn Vmm, name: &str, scratch: &Path) -> Result<Self> {
        let files = [root::loaded_with(vmm.program()), vmm.resources()].concat();
        let root = in_own_thread(|| root::build(&files, !vmm.is_emulated(), scratch))
            .context("cannot make a root for VMMs (a container needs SYS_ADMIN and MKNOD)")?;
        let groups = Groups::open(name).inspect_err(|error| {
            tracing::warn!("VMMs have no limits on CPU, memory and processes: {error:#}")
        });
        Ok(Self { root, filters: Filters::compile()?, groups: groups.ok() })
    }

    /// For when no VMM is left.
    pub fn close(&self) {
        self.groups.iter().for_each(Groups::close);
    }

    pub(crate) fn group(&self, size: Size) -> Option<Group> {
        self.groups.as_ref().map(|groups| groups.new_group(size))
    }

    /// Starts `command` in `network`, with [`CELL`] as its directory. `furnish` runs there first, still as root.
    pub(crate) fn start<T: Send>(
        &self,
        command: &mut Command,
        network: &Namespace,
        furnish: impl FnOnce(&mut Command) -> io::Result<T> + Send,
    ) -> io::Result<(Child, T)> {
        in_own_thread(|| {
            network.move_thread_in()?;
            root::enter_copy(&self.root)?;
            let furnished = furnish(command)?;
            unshare(UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)?;
            become_user(network.user()?)?;
            block_polite_signals();
            self.filters.apply()?;
            let child = aenv_host::start(command)?;
            for (resource, most) in [(Resource::Nofile, Some(MAX_FILES)), (Resource::Core, Some(0))] {
                // It fails if the limit is lower already, or the child has exited.
                let _ = rustix::process::prlimit(
                    Some(Pid::from_child(&child)),
                    resource,
                    Rlimit { current: most, maximum: most },
                );
            }
            Ok((child, furnished))
        })
    }
}

/// The directory of the confined process whose directory in `/proc` is `process`.
pub(crate) fn cell_of(process: &Path) -> PathBuf {
    process.join(format!("root{CELL}"))
}

/// The thread has a root, a directory and a umask of its own.
fn in_own_thread<T: Send>(work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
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

fn unshare(what: UnshareFlags) -> io::Result<()> {
    assert!(!what.contains(UnshareFlags::FILES));
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    Ok(unsafe { thread::unshare_unsafe(what) }?)
}

/// With no capabilities, and no way to gain any.
fn become_user(number: u32) -> io::Result<()> {
    let (user, group, none) = (Uid::from_raw(number), Gid::from_raw(number), CapabilitySet::empty());
    for capability in (0..u64::BITS).map(|bit| CapabilitySet::from_bits_retain(1 << bit)) {
        match thread::remove_capability_from_bounding_set(capability) {
            // Past the last that this kernel has.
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

/// QEMU would answer them by exiting as if its guest had asked it to.
fn block_polite_signals() {
    // SAFETY: zeros are an empty set, which outlives the calls, and the mask is this thread's alone.
    unsafe {
        let mut signals = std::mem::zeroed();
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            libc::sigaddset(&raw mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const signals, std::ptr::null_mut());
    }
}
