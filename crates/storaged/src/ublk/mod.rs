//! Exports as block devices, through the kernel's ublk driver.

mod control;
mod queue;
mod setup;

use std::collections::HashSet;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use self::control::Control;
use crate::content::{Content, Kind};
use crate::workers::Workers;

/// How many requests a device holds at once. One that waits for the store keeps its place.
const DISK_DEPTH: u16 = 8;
/// This must never change: a device keeps the depth that it was created with, and a successor assumes this one.
const IMAGE_DEPTH: u16 = 512;

/// Whether this host can serve ublk devices, and if not, why.
pub fn check() -> io::Result<()> {
    Control::open().map(drop)
}

/// Fails every request to the devices that dead daemons in `directory` have left. Until then their VMMs cannot exit.
pub(crate) fn abandon(directory: &Path) -> io::Result<()> {
    let (Ok(control), Ok(owner_tag)) = (Control::open(), owner_tag(directory)) else { return Ok(()) };
    control.devices(owner_tag)?.try_for_each(|number| control.stop(number))
}

/// A tag that tells this daemon's devices from those of other daemons on the host.
fn owner_tag(directory: &Path) -> io::Result<u64> {
    let identity = directory.metadata()?;
    Ok(0xAE00_0000_0000_0000 ^ identity.dev().rotate_left(40) ^ identity.ino())
}

pub(crate) struct Ublk {
    control: Arc<Control>,
    owner_tag: u64,
    workers: Arc<Workers>,
}

impl Ublk {
    pub(crate) fn open(directory: &Path, workers: Arc<Workers>) -> io::Result<Self> {
        let control = Control::open().or_else(|_| {
            setup::load_driver();
            Control::open()
        })?;
        setup::raise_device_limit();
        setup::hide_disks_from_udev()?;
        Ok(Self { control: Arc::new(control), owner_tag: owner_tag(directory)?, workers })
    }

    /// Removes the devices that dead daemons in the same directory have left, except those in `wanted`.
    pub(crate) fn remove_all_but(&self, wanted: &HashSet<u64>) -> io::Result<()> {
        let mut unwanted = self.control.devices(self.owner_tag)?.filter(|&own| !wanted.contains(&own.into()));
        unwanted.try_for_each(|number| self.control.delete(number))
    }

    pub(crate) fn export(&self, content: Content) -> io::Result<Device> {
        let mut device = self.device(self.control.add(depth_for(&content), self.owner_tag)?);
        self.control.set_geometry(device.number, matches!(content.kind, Kind::Image(_)))?;
        device.queue = Some(queue::spawn(device.number, content, self.workers.clone())?);
        self.control.start(device.number).map(|()| device)
    }

    /// Serves a device that a dead daemon has left.
    pub(crate) fn take_over(&self, content: Content, number: u32) -> io::Result<Device> {
        self.control.start_recovery(number)?;
        let mut device = self.device(number);
        device.queue = Some(queue::spawn(device.number, content, self.workers.clone())?);
        self.control.end_recovery(number).map(|()| device)
    }

    fn device(&self, number: u32) -> Device {
        let path = format!("/dev/ublkb{number}").into();
        Device { number, path, control: self.control.clone(), queue: None }
    }
}

fn depth_for(content: &Content) -> u16 {
    if let Kind::Image(_) = content.kind { IMAGE_DEPTH } else { DISK_DEPTH }
}

/// Removes its device when dropped.
pub(crate) struct Device {
    pub(crate) number: u32,
    pub(crate) path: PathBuf,
    control: Arc<Control>,
    queue: Option<JoinHandle<()>>,
}

impl Drop for Device {
    fn drop(&mut self) {
        // Stopping ends the queue's thread.
        let removed = self.control.stop(self.number).and_then(|()| {
            let _ = self.queue.take().map(JoinHandle::join);
            self.control.delete(self.number)
        });
        if let Err(error) = removed {
            tracing::error!("cannot remove {}: {error}", self.path.display());
        }
    }
}

/// `_IOWR('u', number, …)`, as in `linux/ublk_cmd.h`.
const fn opcode(number: u32, argument_size: u32) -> u32 {
    0xC000_7500 | argument_size << 16 | number
}

/// Joins fields into the fixed command area of an io_uring entry.
fn pack<const N: usize>(fields: &[&[u8]]) -> [u8; N] {
    let mut bytes = fields.iter().copied().flatten().copied();
    std::array::from_fn(|_| bytes.next().unwrap_or(0))
}
