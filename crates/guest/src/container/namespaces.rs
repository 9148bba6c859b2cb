//! The container's namespaces and control group, and how a new process gets into them.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command};

use aenv_guest_protocol::container::Spec;
use aenv_guest_protocol::link::Interface;
use rustix::mount::{self, MountFlags, MountPropagationFlags, UnmountFlags};
use rustix::thread::{self, ThreadNameSpaceType, UnshareFlags};

use super::cgroup;
use crate::boot::SYSCTLS;
use crate::error::Context;

pub(super) enum Namespaces<'a> {
    New(&'a Spec),
    /// Those of the entry point.
    Of {
        pid: u32,
        pidfd: BorrowedFd<'a>,
    },
}

impl Namespaces<'_> {
    /// The mount and control group namespaces are for the child to enter, because the agent has other threads.
    pub(super) fn enter_in_child(&self, command: &mut Command) -> io::Result<()> {
        let (members, entry_point, is_read_only, has_network) = match self {
            Self::New(spec) => (cgroup::members(None)?, None, spec.is_read_only, spec.has_network),
            Self::Of { pid, pidfd } => {
                (cgroup::members(Some(*pid))?, Some(pidfd.try_clone_to_owned()?), false, true)
            }
        };
        let in_child = move || {
            rustix::io::write(&members, b"0")?;
            match &entry_point {
                Some(pidfd) => {
                    let all_but_pids = ThreadNameSpaceType::MOUNT
                        | ThreadNameSpaceType::CONTROL_GROUP
                        | ThreadNameSpaceType::NETWORK
                        | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME
                        | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION;
                    Ok(thread::move_into_thread_name_spaces(pidfd.as_fd(), all_but_pids)?)
                }
                None => mount_own_views(is_read_only, has_network),
            }
        };
        // SAFETY: the closure makes only system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(in_child) };
        Ok(())
    }

    /// This thread enters the other namespaces for a moment, and the child inherits them.
    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let kinds: &[&str] = if let Self::New(_) = self { &["pid", "uts", "ipc", "net"] } else { &["pid"] };
        let own = kinds.iter().map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")));
        let own = own.collect::<io::Result<Vec<_>>>()?;
        let child = match self {
            Self::New(spec) => unshare(spec),
            Self::Of { pidfd, .. } => {
                thread::move_into_thread_name_spaces(*pidfd, ThreadNameSpaceType::PROCESS_ID)
                    .map_err(Into::into)
            }
        }
        .and_then(|()| command.spawn());
        for namespace in own {
            thread::move_into_link_name_space(namespace.as_fd(), None)
                .expect("a thread can return to its own");
        }
        child
    }
}

fn unshare(spec: &Spec) -> io::Result<()> {
    let network = if spec.has_network { UnshareFlags::empty() } else { UnshareFlags::NEWNET };
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    unsafe {
        thread::unshare_unsafe(UnshareFlags::NEWPID | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | network)
    }?;
    rustix::system::sethostname(spec.hostname.as_bytes()).context("set the hostname")?;
    if !spec.domain_name.is_empty() {
        rustix::system::setdomainname(spec.domain_name.as_bytes()).context("set the domain name")?;
    }
    let set = |name: &str, value: &str| {
        fs::write(Path::new("/proc/sys").join(name), value).context(format!("set the sysctl {name}"))
    };
    if !spec.has_network {
        Interface::named("lo")?.bring_up()?;
        SYSCTLS
            .iter()
            .filter(|(name, _)| name.starts_with("net/"))
            .try_for_each(|(name, value)| set(name, value))?;
    }
    spec.sysctls.iter().try_for_each(|(name, value)| set(&name.replace('.', "/"), value))
}

/// Mounts the filesystems that show a process its own namespaces.
fn mount_own_views(is_read_only: bool, has_network: bool) -> io::Result<()> {
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP) }?;
    mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    let views = [(c"cgroup2", c"/sys/fs/cgroup"), (c"proc", c"/proc"), (c"sysfs", c"/sys")];
    let views = &views[..views.len() - usize::from(has_network)];
    views.iter().try_for_each(|(_, place)| mount::unmount(*place, UnmountFlags::DETACH))?;
    let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    views.iter().rev().try_for_each(|(kind, place)| mount::mount(*kind, *place, *kind, flags, c""))?;
    if is_read_only {
        mount::mount_remount(c"/", MountFlags::BIND | MountFlags::RDONLY, c"")?;
    }
    Ok(())
}
