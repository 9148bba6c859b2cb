//! Confines a VMM, in case its guest takes it over.
//!
//! Namespaces, credentials and seccomp filters belong to a thread, and a child inherits them. So a thread of the server
//! confines itself, starts the VMM and ends. Nothing runs between a fork and an exec.

mod breakpoint;
mod root;
mod seccomp;
mod thread;

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Child, Command};

use aenv_host::{Cgroup, CgroupLimits};
use aenv_net::Namespace;
use aenv_types::Id;
use anyhow::{Context, Result};
use rustix::process::{Pid, Resource, Rlimit, prlimit};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

pub(crate) use self::breakpoint::Breakpoint;
pub(crate) use self::root::{WORKDIR, bind_files};
use self::seccomp::Filters;
use self::thread::{become_user, block_termination_signals, in_own_thread, unshare};
use crate::backend::Vmm;
use crate::spec::Size;

const MAX_FILES: u64 = 2048;

pub struct Jail {
    /// A mount namespace, which each VMM gets a copy of.
    root: File,
    filters: Filters,
    /// The parent of the VMMs' control groups, if the host lets the server create one.
    cgroup: Option<Cgroup>,
}

impl Jail {
    /// `name` distinguishes this server's control groups. `scratch` is any directory.
    pub fn new(vmm: &dyn Vmm, name: &str, scratch: &Path) -> Result<Self> {
        let files = [root::program_files(vmm.program()), vmm.resources()].concat();
        let root = in_own_thread(|| root::build(&files, !vmm.is_emulated(), scratch))
            .context("cannot make a root for VMMs (a container needs SYS_ADMIN and MKNOD)")?;
        let cgroup = Cgroup::create_parent(&format!("aenv-{name}")).inspect_err(|error| {
            tracing::warn!("VMMs have no limits on CPU, memory and processes: {error:#}")
        });
        Ok(Self { root, filters: Filters::compile()?, cgroup: cgroup.ok() })
    }

    /// Removes the control groups. Call this when no VMM is left.
    pub fn close(&self) {
        self.cgroup.iter().for_each(Cgroup::remove);
    }

    pub(crate) fn new_cgroup(&self, size: Size) -> Option<VmCgroup> {
        Some(VmCgroup { cgroup: self.cgroup.as_ref()?.child(Id::random().as_str()), size })
    }

    /// Starts `command` in `network`, with [`WORKDIR`] as its directory, which holds `room` bytes. `prepare` runs
    /// there first, still as root.
    pub(crate) fn start<T: Send>(
        &self,
        command: &mut Command,
        network: &Namespace,
        room: u64,
        wants_breakpoint: bool,
        prepare: impl FnOnce(&mut Command) -> io::Result<T> + Send,
    ) -> io::Result<(Child, T, Option<Breakpoint>)> {
        in_own_thread(|| {
            network.move_thread_in()?;
            root::enter_copy(&self.root, room)?;
            let prepared = prepare(command)?;
            unshare(UnshareFlags::NEWPID | UnshareFlags::NEWIPC | UnshareFlags::NEWUTS)?;
            become_user(network.user()?)?;
            block_termination_signals();
            let breakpoint = wants_breakpoint.then(Breakpoint::set).and_then(Result::ok);
            self.filters.apply()?;
            let child = aenv_host::start(command)?;
            for (resource, max) in [(Resource::Nofile, Some(MAX_FILES)), (Resource::Core, Some(0))] {
                // This fails if the limit is lower already, or if the child has exited.
                let _ =
                    prlimit(Some(Pid::from_child(&child)), resource, Rlimit { current: max, maximum: max });
            }
            Ok((child, prepared, breakpoint))
        })
    }
}

/// One VMM's control group.
#[derive(Serialize, Deserialize)]
pub(crate) struct VmCgroup {
    #[serde(flatten)]
    pub(crate) cgroup: Cgroup,
    size: Size,
}

impl VmCgroup {
    /// The limits leave room for the VMM's own work, so a guest that uses all its resources reaches none of them.
    pub(crate) fn confine(&self, pid: i32) -> io::Result<()> {
        let vcpus = u64::from(self.size.vcpus);
        let guest_bytes = u64::from(self.size.memory_mib) << 20;
        let memory_bytes = guest_bytes + guest_bytes / 4 + (256 << 20);
        self.cgroup.confine(pid, &CgroupLimits { cpus: vcpus + 1, memory_bytes, threads: vcpus + 96 })
    }
}

/// Checks that the server can create control groups, and says which version the host has.
pub fn check_cgroups() -> Result<String> {
    let cgroup = Cgroup::create_parent(&format!("aenv-check-{}", Id::random()))?;
    cgroup.remove();
    Ok(format!("version {}", cgroup.version()))
}
