//! Turns a restored base snapshot into a sandbox: stacks the image's layers and the disk, and makes that the root.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use aenv_guest_protocol::control::{Mount, Partition};
use rustix::mount::{self as sys, MountFlags};

use crate::additions::Stacked;
use crate::boot::KERNEL_MOUNTS;
use crate::disk::Upper;
use crate::error::Context;
use crate::overlay::{self, DISK, EMPTY, UPPER};
use crate::{modules, os};

const WORK: &str = "/disk/work";
const NEW_ROOT: &str = "/sysroot";

pub(crate) struct Assembled {
    pub(crate) disk: File,
    /// Whether no sandbox has used the disk with these layers.
    pub(crate) is_new: bool,
    pub(crate) uppers: Vec<Upper>,
}

pub(crate) fn assemble(request: &Mount) -> io::Result<Assembled> {
    let image = find_drive(true)?;
    let disk = find_drive(false)?;
    let image_drive = File::open(&image)?;
    let mut number = 0;
    let mut mount_layer = |layer: &Partition, target: &str| {
        number += 1;
        add_partition(&image_drive, number, layer).context(format!("add partition {number}"))?;
        let kind = layer.filesystem.as_deref().unwrap_or("erofs");
        // A journal cannot be replayed on a read-only drive.
        let options = if kind == "ext4" { c"noload" } else { c"" };
        os::mount(&format!("{image}{number}"), target, kind, MountFlags::RDONLY, options)
    };
    let (mut lowers, mut additions) = (Vec::new(), Vec::new());
    for (number, layer) in (1..).zip(&request.layers) {
        let target = format!("/layers/{number}");
        mount_layer(layer, &target)?;
        additions.extend(layer.added.clone().map(|addition| (addition, Vec::new())));
        additions.last_mut().map_or(&mut lowers, |(_, layers)| layers).push(target);
    }
    fs::create_dir(EMPTY)?;
    if lowers.is_empty() {
        lowers.push(EMPTY.into());
    }
    // Unwritten sectors read as zeros already, and background work would only grow snapshots.
    os::mount(&disk, DISK, "ext4", MountFlags::empty(), c"noinit_itable,no_prefetch_block_bitmaps")?;
    let disk = File::open(DISK)?;
    let mut stacked = Stacked::default();
    let mut model = lowers[lowers.len() - 1].clone();
    additions.into_iter().try_for_each(|addition| stacked.add(addition, &mut lowers, &mut model))?;
    let is_new = overlay::ensure_upper(UPPER, &model)?;
    overlay::attach(&overlay::make(&lowers, Some((UPPER, WORK)))?, NEW_ROOT)?;
    switch_root()?;

    let mut uppers = stacked.finish()?;
    uppers.push(Upper { place: "/".into(), name: "upper".into() });
    if let Some(layer) = &request.modules {
        mount_layer(layer, modules::TREE)?;
        modules::load_on_demand()?;
    }
    Ok(Assembled { disk, is_new, uppers })
}

/// The VMMs number drives differently, but only the image is read-only.
fn find_drive(read_only: bool) -> io::Result<String> {
    let is_it = |name: &&str| {
        fs::read(format!("/sys/block/{name}/ro")).is_ok_and(|flag| flag.starts_with(b"1") == read_only)
    };
    let name = ["vda", "vdb"].into_iter().find(is_it);
    name.map(|name| format!("/dev/{name}")).ok_or_else(|| io::Error::other("a drive is missing"))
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

fn switch_root() -> io::Result<()> {
    let trees = KERNEL_MOUNTS.map(File::open);
    std::env::set_current_dir(NEW_ROOT)?;
    sys::mount_move(".", "/").context("move the root")?;
    std::os::unix::fs::chroot(".")?;
    // The mounts move after the `chroot`, because the image may have symlinks at their paths.
    let mut trees = trees.into_iter().zip(KERNEL_MOUNTS);
    trees.try_for_each(|(tree, place)| overlay::attach(&tree?.into(), place).context(format!("move {place}")))
}
