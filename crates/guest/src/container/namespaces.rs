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

use super::cgroup::Cgroup;
use super::confinement;
use super::networks::Link;
use crate::boot::SYSCTLS;
use crate::error::Context;
use crate::mount_namespace::MountNamespace;

pub(super) enum Namespaces<'a> {
    /// The mount namespace is a copy of the one that is given. A service's network namespace exists already.
    New(&'a Spec, &'a MountNamespace, Option<&'a Link>),
    /// Those of the entry point.
    Of { pid: u32, pidfd: BorrowedFd<'a> },
}

impl Namespaces<'_> {
    /// The mount and control group namespaces are for the child to enter, because the agent has other threads.
    pub(super) fn enter_in_child(&self, command: &mut Command, cgroup: &Cgroup) -> io::Result<()> {
        let (members, enter): (_, Box<dyn Fn() -> io::Result<()> + Send + Sync>) = match *self {
            Self::New(Spec { service, is_read_only, has_network, .. }, mounts, _) => {
                let is_privileged = service.as_ref().map(|service| service.is_privileged);
                let (mounts, is_read_only, has_network) = (mounts.clone(), *is_read_only, *has_network);
                let enter = move || {
                    mounts.join().and_then(|()| mount_own_views(is_privileged, is_read_only, has_network))
                };
                (cgroup.members(None)?, Box::new(enter))
            }
            Self::Of { pid, pidfd } => {
                let pidfd = pidfd.try_clone_to_owned()?;
                let all_but_pids = ThreadNameSpaceType::MOUNT
                    | ThreadNameSpaceType::CONTROL_GROUP
                    | ThreadNameSpaceType::NETWORK
                    | ThreadNameSpaceType::HOST_NAME_AND_NIS_DOMAIN_NAME
                    | ThreadNameSpaceType::INTER_PROCESS_COMMUNICATION;
                let enter = move || Ok(thread::move_into_thread_name_spaces(pidfd.as_fd(), all_but_pids)?);
                (cgroup.members(Some(pid))?, Box::new(enter))
            }
        };
        let in_child = move || rustix::io::write(&members, b"0").map_err(Into::into).and_then(|_| enter());
        // SAFETY: the closure makes only system calls; it neither allocates nor locks.
        unsafe { command.pre_exec(in_child) };
        Ok(())
    }

    /// This thread enters the other namespaces for a moment, and the child inherits them.
    pub(super) fn spawn(&self, mut command: Command) -> io::Result<Child> {
        let kinds: &[&str] = if let Self::New(..) = self { &["pid", "uts", "ipc", "net"] } else { &["pid"] };
        let own = kinds.iter().map(|kind| File::open(format!("/proc/thread-self/ns/{kind}")));
        let own = own.collect::<io::Result<Vec<_>>>()?;
        let child = match self {
            Self::New(spec, _, link) => unshare(spec, *link),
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

fn unshare(spec: &Spec, link: Option<&Link>) -> io::Result<()> {
    let is_offline = link.is_none() && !spec.has_network;
    let network = if is_offline { UnshareFlags::NEWNET } else { UnshareFlags::empty() };
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    unsafe {
        thread::unshare_unsafe(UnshareFlags::NEWPID | UnshareFlags::NEWUTS | UnshareFlags::NEWIPC | network)
    }?;
    link.iter().try_for_each(|link| thread::move_into_link_name_space(link.namespace.as_fd(), None))?;
    rustix::system::sethostname(spec.hostname.as_bytes()).context("set the hostname")?;
    if !spec.domain_name.is_empty() {
        rustix::system::setdomainname(spec.domain_name.as_bytes()).context("set the domain name")?;
    }
    if is_offline {
        set_up_network()?;
    }
    spec.sysctls.iter().try_for_each(|(name, value)| set_sysctl(&name.replace('.', "/"), value))
}

/// For a thread that has a new network namespace.
pub(super) fn set_up_network() -> io::Result<()> {
    Interface::named("lo")?.bring_up()?;
    SYSCTLS
        .iter()
        .filter(|(name, _)| name.starts_with("net/"))
        .try_for_each(|(name, value)| set_sysctl(name, value))
}

fn set_sysctl(name: &str, value: &str) -> io::Result<()> {
    fs::write(Path::new("/proc/sys").join(name), value).context(format!("set the sysctl {name}"))
}

/// Mounts the filesystems that show a process its own namespaces. Only a service has `is_privileged`.
fn mount_own_views(is_privileged: Option<bool>, is_read_only: bool, has_network: bool) -> io::Result<()> {
    // SAFETY: unsharing is unsound only for the descriptor table, and this leaves that shared.
    unsafe { thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP) }?;
    mount::mount_change(c"/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC)?;
    if let Some(is_privileged) = is_privileged {
        confinement::mount_kernel_files(is_privileged)?;
    } else {
        let views = [(c"cgroup2", c"/sys/fs/cgroup"), (c"proc", c"/proc"), (c"sysfs", c"/sys")];
        let views = &views[..views.len() - usize::from(has_network)];
        views.iter().try_for_each(|(_, place)| mount::unmount(*place, UnmountFlags::DETACH))?;
        let flags = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
        views.iter().rev().try_for_each(|(kind, place)| mount::mount(*kind, *place, *kind, flags, c""))?;
    }
    if is_read_only {
        mount::mount_remount(c"/", MountFlags::BIND | MountFlags::RDONLY, c"")?;
    }
    Ok(())
}
