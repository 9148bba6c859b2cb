//! Exports as block devices, through the kernel's ublk driver.

mod control;
mod queue;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::JoinHandle;

use self::control::Control;
use self::queue::Served;
use crate::content::Content;
use crate::workers::Workers;

/// How many requests a device holds at once. One that waits for the store keeps its place.
const DISK_DEPTH: u16 = 8;
/// All the sandboxes of an image share its device.
const IMAGE_DEPTH: u16 = 512;

/// Whether this host can serve ublk devices, and if not, why.
pub fn check() -> io::Result<()> {
    Control::open().map(drop)
}

pub(crate) struct Ublk {
    control: Arc<Control>,
    /// Marks this server's devices among those of other servers on the host.
    owner_tag: u64,
    workers: Arc<Workers>,
}

impl Ublk {
    /// Also removes the devices that a killed server in `directory` left.
    pub(crate) fn open(directory: &Path, workers: Arc<Workers>) -> io::Result<Self> {
        let identity = directory.metadata()?;
        let owner_tag = 0xAE00_0000_0000_0000 ^ identity.dev().rotate_left(40) ^ identity.ino();
        // Distributions ship the driver without loading it. If this fails, the second try says what is wrong.
        let control = Control::open().or_else(|_| {
            let _ = aenv_process::run(aenv_process::tool("modprobe").arg("ublk_drv"));
            Control::open()
        })?;
        for entry in std::fs::read_dir("/dev")?.flatten() {
            let number = entry.file_name().to_str().and_then(|name| name.strip_prefix("ublkc")?.parse().ok());
            if let Some(number) =
                number.filter(|number| control.owner_tag(*number).is_ok_and(|tag| tag == owner_tag))
            {
                control.delete(number)?;
            }
        }
        Ok(Self { control: Arc::new(control), owner_tag, workers })
    }

    pub(crate) fn export(&self, content: Content) -> io::Result<Device> {
        let is_image = matches!(content, Content::Image(_));
        let depth = if is_image { IMAGE_DEPTH } else { DISK_DEPTH };
        let number = self.control.add(depth, self.owner_tag)?;
        let mut device = Device {
            number,
            path: format!("/dev/ublkb{number}").into(),
            control: self.control.clone(),
            queue: None,
            lost_writes: Arc::default(),
        };
        self.control.set_geometry(number, is_image)?;
        let served =
            Served { content, workers: self.workers.clone(), lost_writes: device.lost_writes.clone() };
        device.queue = Some(queue::spawn(number, depth, served)?);
        self.control.start(number)?;
        Ok(device)
    }
}

/// Removes its device when dropped.
pub(crate) struct Device {
    number: u32,
    path: PathBuf,
    control: Arc<Control>,
    queue: Option<JoinHandle<()>>,
    lost_writes: Arc<AtomicBool>,
}

impl Device {
    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// The host's page cache acknowledges a guest's write before it gets here, so the guest may not know.
    pub(crate) fn has_lost_writes(&self) -> bool {
        self.lost_writes.load(Ordering::Acquire)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // Stopping ends the queue's thread. Deleting waits until that has let go of the device.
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
