//! How large a VM may be.

use std::ops::RangeInclusive;

use aenv_types::Shape;

use crate::error::{Error, Result};

const VCPUS: RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: RangeInclusive<u32> = 192..=256 << 10;
const DISK_MIB: RangeInclusive<u32> = 64..=1 << 20;

pub fn check_shape(shape: Shape) -> Result<()> {
    let limits = [
        (shape.vcpus, VCPUS, "vCPUs (cpuCount)"),
        (shape.memory_mib, MEMORY_MIB, "MiB of memory (memoryMB)"),
        (shape.disk_mib, DISK_MIB, "MiB of disk (diskSizeMB)"),
    ];
    match limits.into_iter().find(|(asked, allowed, _)| !allowed.contains(asked)) {
        Some((asked, allowed, unit)) => Err(Error::Invalid(format!(
            "{asked} {unit} is out of range: ask for {} to {}",
            allowed.start(),
            allowed.end()
        ))),
        None => Ok(()),
    }
}
