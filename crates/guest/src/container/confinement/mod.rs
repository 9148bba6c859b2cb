//! What keeps a service's root from the machine, and so from the other services. The defaults are Docker's.

mod devices;
mod syscalls;

use std::io;

use rustix::io::Errno;
use rustix::mount::{self, MountFlags};

pub(super) use self::devices::{devices, mount_devices, restrict_devices};
pub(super) use self::syscalls::SyscallFilter;

const READ_ONLY: [&std::ffi::CStr; 5] =
    [c"/proc/bus", c"/proc/fs", c"/proc/irq", c"/proc/sys", c"/proc/sysrq-trigger"];
const HIDDEN: [&std::ffi::CStr; 11] = [
    c"/proc/acpi",
    c"/proc/asound",
    c"/proc/kcore",
    c"/proc/keys",
    c"/proc/latency_stats",
    c"/proc/sched_debug",
    c"/proc/scsi",
    c"/proc/timer_list",
    c"/proc/timer_stats",
    c"/sys/devices/virtual/powercap",
    c"/sys/firmware",
];

/// Mounts the filesystems that show a service its own namespaces. This only makes system calls.
pub(super) fn mount_kernel_files(is_privileged: bool) -> io::Result<()> {
    let plain = MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC;
    let guarded = if is_privileged { plain } else { plain | MountFlags::RDONLY };
    for (kind, place, flags) in
        [(c"proc", c"/proc", plain), (c"sysfs", c"/sys", guarded), (c"cgroup2", c"/sys/fs/cgroup", plain)]
    {
        mount::mount(kind, place, kind, flags, c"")?;
    }
    // A kernel may lack message queues.
    let _ = mount::mount(c"mqueue", c"/dev/mqueue", c"mqueue", plain, c"");
    if is_privileged {
        return Ok(());
    }
    let if_there = |outcome| if outcome == Err(Errno::NOENT) { Ok(()) } else { outcome };
    let protect = |place| mount::mount_remount(place, guarded | MountFlags::BIND, c"");
    protect(c"/sys/fs/cgroup")?;
    for place in READ_ONLY {
        if_there(mount::mount_bind(place, place).and_then(|()| protect(place)))?;
    }
    for place in HIDDEN {
        if_there(match mount::mount_bind(c"/dev/null", place) {
            Err(Errno::NOTDIR) => mount::mount(c"tmpfs", place, c"tmpfs", MountFlags::RDONLY, c""),
            outcome => outcome,
        })?;
    }
    Ok(())
}
