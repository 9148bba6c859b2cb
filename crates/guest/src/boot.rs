//! What happens once, before a blank is captured. The drives stay untouched: a restore swaps their content.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::symlink;
use std::path::Path;

use aenv_guest_protocol::link::{GATEWAY, GUEST, Interface};
use rustix::mount::MountFlags;
use rustix::process::{Resource, Rlimit};

use crate::Context;

/// They need nothing of an image, so a start only has to move them into its root.
pub(crate) const KERNELS_TREES: [&str; 3] = ["/proc", "/sys", "/dev"];

pub(crate) fn prepare() -> io::Result<()> {
    mount_kernels_trees()?;
    load_modules(Path::new("/modules"))?;
    crate::modules::make_devices()?;
    crate::reclaim::configure()?;
    rustix::system::sethostname(crate::names::HOSTNAME.as_bytes())?;
    rustix::process::setrlimit(Resource::Nofile, Rlimit { current: Some(65_536), maximum: Some(1 << 20) })?;
    Interface::named("lo")?.bring_up()?;
    let link = Interface::named("eth0")?;
    link.connect(GUEST, GATEWAY).and_then(|()| link.route_through(GATEWAY)).context("configure eth0")
}

fn mount_kernels_trees() -> io::Result<()> {
    mount("proc", "/proc", c"")?;
    mount("sysfs", "/sys", c"")?;
    mount("cgroup2", "/sys/fs/cgroup", c"")?;
    mount("devtmpfs", "/dev", c"")?;
    mount("devpts", "/dev/pts", c"gid=5,mode=620,ptmxmode=666")?;
    mount("tmpfs", "/dev/shm", c"")?;
    symlink("/proc/self/fd", "/dev/fd")?;
    (0..)
        .zip(["stdin", "stdout", "stderr"])
        .try_for_each(|(fd, name)| symlink(format!("fd/{fd}"), format!("/dev/{name}")))
}

/// Mounts a filesystem that has no device.
fn mount(kind: &str, target: &str, options: &std::ffi::CStr) -> io::Result<()> {
    fs::create_dir_all(target).context(target)?;
    rustix::mount::mount(kind, target, kind, MountFlags::NOSUID, options).context(format!("mount {target}"))
}

/// The host names the modules so that their order is that of their dependencies.
fn load_modules(directory: &Path) -> io::Result<()> {
    let mut modules =
        fs::read_dir(directory)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    modules.sort();
    for module in modules {
        match rustix::system::finit_module(File::open(&module)?, c"", 0) {
            // An accelerated variant that this CPU cannot run.
            Err(rustix::io::Errno::NODEV) => {}
            outcome => outcome.context(module.display())?,
        }
        // The initial filesystem is memory.
        fs::remove_file(module)?;
    }
    Ok(())
}
