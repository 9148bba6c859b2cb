//! Takes the CPUs and the memory that a sandbox has not asked for offline, so that it can grow without a restart.

use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_guest_protocol::control::UsableSize;

use crate::{cgroup, os};

const CPUS: &str = "/sys/devices/system/cpu";
const MEMORY: &str = "/sys/devices/system/memory";

pub(super) fn set(UsableSize { vcpus, memory_bytes, spare_bytes }: UsableSize) -> io::Result<()> {
    // The first CPU has no switch.
    for (number, switch) in switches(CPUS, "cpu") {
        fs::write(switch, if number < vcpus { "1" } else { "0" })?;
    }
    let block_size =
        u64::from_str_radix(os::read_text(Path::new(MEMORY).join("block_size_bytes")).trim(), 16);
    let wanted = usize::try_from(spare_bytes / block_size.unwrap_or(u64::MAX)).unwrap_or(0);
    let (offline, online): (Vec<_>, Vec<_>) = switches(MEMORY, "memory")
        .into_iter()
        .map(|it| it.1)
        .partition(|switch| os::read_text(switch).trim() == "0");
    offline.iter().skip(wanted).try_for_each(|switch| fs::write(switch, "1"))?;
    // A block that has some of the kernel's own memory stays. The control group's limit holds all the same.
    let removed = online.iter().rev().filter(|switch| fs::write(switch, "0").is_ok());
    removed.take(wanted.saturating_sub(offline.len())).for_each(drop);
    cgroup::show_size(memory_bytes)
}

/// The `online` files of the numbered devices in `directory`, in order.
fn switches(directory: &str, prefix: &str) -> Vec<(u32, PathBuf)> {
    let switch = |device: PathBuf| {
        let number = device.file_name()?.to_str()?.strip_prefix(prefix)?.parse().ok()?;
        Some((number, device.join("online"))).filter(|(_, switch)| switch.exists())
    };
    let mut switches = Vec::from_iter(os::children(Path::new(directory)).filter_map(switch));
    switches.sort();
    switches
}
