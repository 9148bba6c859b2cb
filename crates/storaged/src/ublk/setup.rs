//! Prepares the host for guests' disks as ublk devices. Nothing here outlasts a reboot.

use std::path::Path;
use std::{fs, io};

use aenv_host::{run, tool};

/// Enough for a disk and an image for each of the most sandboxes that a host runs, twice over.
const MAX_DEVICES: u32 = 16_384;
const DEVICE_LIMIT: &str = "/sys/module/ublk_drv/parameters/ublks_max";
const UDEV_RULES: &str = "/run/udev/rules.d";
const UDEV_RULE: &str = include_str!("59-aenv.rules");

/// Distributions ship the driver without loading it. If this fails, opening the driver says what is wrong.
pub(super) fn load_driver() {
    // In the oldest drivers the limit can be set only now.
    let _ = run(tool("modprobe").arg("ublk_drv").arg(format!("ublks_max={MAX_DEVICES}")));
}

/// Before Linux 6.15 the driver stops at 64 devices unless it is told otherwise.
pub(super) fn raise_device_limit() {
    let limit = fs::read_to_string(DEVICE_LIMIT).ok().and_then(|text| text.trim().parse::<u32>().ok());
    if let Some(limit) = limit.filter(|limit| *limit < MAX_DEVICES)
        && let Err(error) = fs::write(DEVICE_LIMIT, MAX_DEVICES.to_string())
    {
        tracing::warn!(
            "ublk stops at {limit} disks, because {DEVICE_LIMIT} cannot be raised ({error}): \
             load ublk_drv with ublks_max={MAX_DEVICES}, or use --disk-export fuse"
        );
    }
}

/// Keeps udev from parsing, as root, what a guest has written to its disk.
pub(super) fn hide_disks_from_udev() -> io::Result<()> {
    let path = Path::new(UDEV_RULES).join("59-aenv.rules");
    if fs::read_to_string(&path).is_ok_and(|rule| rule == UDEV_RULE) {
        return Ok(());
    }
    fs::create_dir_all(UDEV_RULES).and_then(|()| fs::write(&path, UDEV_RULE)).map_err(|error| {
        io::Error::other(format!(
            "cannot write {}, which keeps udev from reading guests' disks ({error}): \
             make it writable, or use --disk-export fuse",
            path.display()
        ))
    })?;
    // A host may have no udev, and a container no udevadm. udev also finds new rules itself, within three seconds.
    let _ = run(tool("udevadm").args(["control", "--reload"]));
    Ok(())
}
