//! The image drive: a partition for each layer, and the images that have joined the sandbox without a path of their own.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use aenv_guest_protocol::control::Partition;
use aenv_sync::lock;
use rustix::mount::{MountFlags, UnmountFlags};

use crate::error::Context;
use crate::{os, overlay};

/// In the kernel's first root, where the sandbox's own root hides it.
pub(crate) const LAYERS: &str = "/layers";

pub(crate) struct Images {
    device: String,
    drive: File,
    /// [`LAYERS`].
    directory: File,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    partitions: i32,
    /// By name. An image is mounted when it is first used, and then has its layers' directories.
    joined: HashMap<String, (Vec<Partition>, Vec<String>)>,
}

impl Images {
    /// Must be called before the root is switched.
    pub(crate) fn open(device: String) -> io::Result<Self> {
        fs::create_dir_all(LAYERS)?;
        Ok(Self {
            drive: File::open(&device)?,
            directory: File::open(LAYERS)?,
            device,
            state: Mutex::default(),
        })
    }

    /// Mounts a layer where `place` says for its number, and returns the directory that has its files.
    pub(crate) fn mount(&self, layer: &Partition, place: impl FnOnce(i32) -> String) -> io::Result<String> {
        self.mount_in(&mut lock(&self.state).partitions, layer, place)
    }

    fn mount_in(
        &self,
        count: &mut i32,
        layer: &Partition,
        place: impl FnOnce(i32) -> String,
    ) -> io::Result<String> {
        let number = *count + 1;
        add_partition(&self.drive, number, layer).context(format!("add partition {number}"))?;
        *count = number;
        let kind = if layer.is_disk { "ext4" } else { layer.filesystem.as_deref().unwrap_or("erofs") };
        // A journal cannot be replayed on a read-only drive.
        let options = if kind == "ext4" { c"noload,no_prefetch_block_bitmaps" } else { c"" };
        let place = place(number);
        os::mount(&format!("{}{number}", self.device), &place, kind, MountFlags::RDONLY, options)?;
        Ok(if layer.is_disk { format!("{place}/upper") } else { place })
    }

    pub(crate) fn add(&self, name: &str, layers: &[Partition]) {
        lock(&self.state).joined.entry(name.into()).or_insert_with(|| (layers.into(), Vec::new()));
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        lock(&self.state).joined.contains_key(name)
    }

    /// The directories of a joined image's layers, lowest first.
    pub(crate) fn lowers(&self, name: &str) -> io::Result<Vec<String>> {
        let State { partitions, joined } = &mut *lock(&self.state);
        let missing =
            || io::Error::new(ErrorKind::NotFound, "the sandbox no longer has the container's image");
        let (layers, lowers) = joined.get_mut(name).ok_or_else(missing)?;
        for layer in &layers[lowers.len()..] {
            let place = |number: i32| self.hidden(&number.to_string()).display().to_string();
            lowers.push(self.mount_in(partitions, layer, place)?);
        }
        Ok(lowers.clone())
    }

    /// Mounts `image` with its changes in `directory`, unless that is done, and returns a path to it. No other process
    /// can reach that path. The flag says whether the directory is new.
    pub(crate) fn writable(&self, name: &str, image: &str, directory: &Path) -> io::Result<(PathBuf, bool)> {
        let lowers = self.lowers(image)?;
        let _only_one = lock(&self.state);
        let place = self.hidden(&format!("writable-{name}"));
        if place.exists() {
            return Ok((place, false));
        }
        fs::create_dir_all(directory)?;
        let [upper, work] = ["upper", "work"].map(|name| directory.join(name).display().to_string());
        let is_new = overlay::ensure_upper(&upper, &lowers[lowers.len() - 1])?;
        overlay::attach(&overlay::make(&lowers, Some((&upper, &work)))?, &place)?;
        Ok((place, is_new))
    }

    /// Undoes [`Self::writable`], but leaves the changes.
    pub(crate) fn release(&self, name: &str) {
        let place = self.hidden(&format!("writable-{name}"));
        // Removing the mount point also unmounts the copies that other namespaces have.
        let _ = rustix::mount::unmount(&place, UnmountFlags::DETACH).map(|()| fs::remove_dir(place));
    }

    fn hidden(&self, name: &str) -> PathBuf {
        os::path_of(&self.directory).join(name)
    }
}

/// Whether the directory that [`Images::mount`] has returned is on a build's disk.
pub(crate) fn is_a_builds(layer: &str) -> bool {
    layer.ends_with("/upper")
}

fn add_partition(drive: &File, number: i32, place: &Partition) -> io::Result<()> {
    /// `blkpg_partition`
    #[repr(C)]
    struct Extent(u64, u64, i32, [u8; 128]);
    /// `blkpg_ioctl_arg`: the operation, flags, the length of the data, and the data.
    #[repr(C)]
    struct Argument<'a>(i32, i32, i32, &'a Extent);
    const BLKPG: libc::Ioctl = 0x1269;
    const ADD_PARTITION: i32 = 1;

    let extent = Extent(place.offset, place.size, number, [0; 128]);
    let argument =
        Argument(ADD_PARTITION, 0, size_of::<Extent>().try_into().map_err(io::Error::other)?, &extent);
    // SAFETY: both structures have the layout that BLKPG reads, and outlive the call.
    os::check(unsafe { libc::ioctl(drive.as_raw_fd(), BLKPG, &raw const argument) })
}
