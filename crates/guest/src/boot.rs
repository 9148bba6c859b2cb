//! Runs once, before the base snapshot is captured. It must not read the drives, because a restore swaps them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use aenv_guest_protocol::link::{GATEWAY, GUEST, Interface};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit};

use crate::error::Context;
use crate::os;

/// These do not depend on the image, so they are mounted at boot and only moved into the root later.
pub(crate) const KERNEL_MOUNTS: [&str; 3] = ["/proc", "/sys", "/dev"];

pub(crate) fn prepare() -> io::Result<()> {
    mount_kernel_filesystems()?;
    load_modules(Path::new("/modules"))?;
    crate::modules::make_devices()?;
    crate::reclaim::configure()?;
    rustix::system::sethostname(crate::names::HOSTNAME.as_bytes())?;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    Interface::named("lo")?.bring_up()?;
    let link = Interface::named("eth0")?;
    link.connect(GUEST, GATEWAY).and_then(|()| link.route_through(GATEWAY)).context("configure eth0")
}

fn mount_kernel_filesystems() -> io::Result<()> {
    let mount =
        |kind, target, options| os::mount(kind, target, kind, MountFlags::NOSUID, options).context(target);
    mount("proc", "/proc", c"")?;
    mount("sysfs", "/sys", c"")?;
    mount("cgroup2", "/sys/fs/cgroup", c"")?;
    mount("devtmpfs", "/dev", c"")?;
    mount("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", c"")?;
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
