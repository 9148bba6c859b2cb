//! Runs once, before the base snapshot is captured. It must not read the drives, because a restore swaps them.

use std::fs::{self, File};
use std::io;
use std::net::TcpListener;
use std::os::unix::fs::symlink;
use std::path::Path;

use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::error::Context;
use crate::os;

/// These do not depend on the image, so they are mounted at boot and only moved into the root later.
pub(crate) const KERNEL_MOUNTS: [&str; 3] = ["/proc", "/sys", "/dev"];

/// What Docker sets in a container, and what a container gets from a host of the usual size. A small machine's own
/// defaults would refuse much that works there.
pub(crate) const SYSCTLS: [(&str, &str); 9] = [
    ("net/ipv4/ip_unprivileged_port_start", "0"),
    ("net/ipv4/ping_group_range", "0 2147483647"),
    ("net/ipv4/tcp_max_syn_backlog", "4096"),
    // Otherwise a mapping that is larger than the memory fails, even if it is never touched.
    ("vm/overcommit_memory", "1"),
    ("fs/file-max", "9223372036854775807"),
    ("fs/epoll/max_user_watches", "4194304"),
    ("fs/inotify/max_user_watches", "524288"),
    ("kernel/pid_max", "4194304"),
    ("kernel/threads-max", "262144"),
];

/// Returns the agent's listening socket.
pub(crate) fn prepare() -> io::Result<TcpListener> {
    mount_kernel_filesystems()?;
    load_modules(Path::new("/modules"))?;
    crate::cgroup::enter().context("enter the task's control group")?;
    crate::modules::make_devices()?;
    crate::reclaim::configure()?;
    rustix::system::sethostname(crate::names::HOSTNAME.as_bytes())?;
    for (name, value) in SYSCTLS {
        fs::write(Path::new("/proc/sys").join(name), value).context(name)?;
    }
    setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    setrlimit(Resource::Nproc, Rlimit { current: None, maximum: None })?;
    crate::network::configure().context("configure the network")
}

fn mount_kernel_filesystems() -> io::Result<()> {
    let mount =
        |kind, target, options| os::mount(kind, target, kind, MountFlags::NOSUID, options).context(target);
    mount("proc", "/proc", c"")?;
    mount("sysfs", "/sys", c"")?;
    mount("devtmpfs", "/dev", c"")?;
    mount("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", c"")?;
    // A kernel may lack message queues.
    let _ = mount("mqueue", "/dev/mqueue", c"");
    link_descriptors()
}

pub(crate) fn link_descriptors() -> io::Result<()> {
    symlink("/proc/kcore", "/dev/core")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    let mut streams = ["stdin", "stdout", "stderr"].into_iter().enumerate();
    streams.try_for_each(|(fd, name)| symlink(format!("fd/{fd}"), format!("/dev/{name}")))
}

/// Loads the modules in name order. The host names them so that dependencies come first.
fn load_modules(directory: &Path) -> io::Result<()> {
    let mut modules =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match rustix::system::finit_module(File::open(&module)?, c"", 0) {
            // The module is an accelerated variant that this CPU cannot run.
            Err(rustix::io::Errno::NODEV) => {}
            outcome => outcome.context(module.display())?,
        }
        // The initramfs is in memory, so deleting the file frees that memory.
        fs::remove_file(module)?;
    }
    Ok(())
}
