//! Turns a blank into a sandbox: stacks the image's layers and the disk, and makes that the root.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::Path;

use aenv_protocol::control::{Mount, Partition};
use rustix::fs::{CWD, XattrFlags};
use rustix::mount::{self as sys, FsMountFlags, FsOpenFlags, MountAttrFlags, MountFlags, MoveMountFlags};

use crate::boot::mount;
use crate::{Context, files, modules};

const UPPER: &str = "/disk/upper";
const WORK: &str = "/disk/work";
const NEW_ROOT: &str = "/sysroot";

pub(crate) struct Assembled {
    pub(crate) disk: File,
    /// Whether no sandbox has used the disk before.
    pub(crate) is_new: bool,
}

pub(crate) fn assemble(request: &Mount) -> io::Result<Assembled> {
    let (image, disk) = (find_drive(true)?, find_drive(false)?);
    let (image_drive, mut number) = (File::open(&image)?, 0);
    let mut mount_layer = |layer: &Partition, target: &str| {
        number += 1;
        add_partition(&image_drive, number, layer).context(format!("add partition {number}"))?;
        let kind = layer.filesystem.as_deref().unwrap_or("erofs");
        // A journal cannot be replayed on a read-only drive.
        let options = if kind == "ext4" { c"noload" } else { c"" };
        mount_drive(&format!("{image}{number}"), target, kind, MountFlags::RDONLY, options)
    };
    let mut lowers: Vec<_> = (1..=request.layers.len()).map(|number| format!("/layers/{number}")).collect();
    request.layers.iter().zip(&lowers).try_for_each(|(layer, target)| mount_layer(layer, target))?;
    if lowers.is_empty() {
        fs::create_dir("/empty")?;
        lowers.push("/empty".into());
    }
    // Unwritten sectors read as zeros already, and background work would only grow snapshots.
    mount_drive(&disk, "/disk", "ext4", MountFlags::empty(), c"noinit_itable,no_prefetch_block_bitmaps")?;
    let assembled = Assembled { disk: File::open("/disk")?, is_new: !Path::new(UPPER).exists() };
    if assembled.is_new {
        fs::create_dir(UPPER)?;
        copy_attributes(lowers[lowers.len() - 1].as_ref(), UPPER.as_ref())?;
    }
    mount_overlay(&lowers).context("mount the overlay")?;
    switch_root()?;
    if let Some(layer) = &request.modules {
        mount_layer(layer, modules::TREE)?;
        modules::load_on_demand()?;
    }
    Ok(assembled)
}

/// The VMMs number drives differently, but only the image is read-only.
fn find_drive(read_only: bool) -> io::Result<String> {
    let is_it = |name: &&str| {
        fs::read(format!("/sys/block/{name}/ro")).is_ok_and(|flag| flag.starts_with(b"1") == read_only)
    };
    ["vda", "vdb"]
        .into_iter()
        .find(is_it)
        .map(|name| format!("/dev/{name}"))
        .ok_or_else(|| io::Error::other("a drive is missing"))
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
    match unsafe { libc::ioctl(drive.as_raw_fd(), BLKPG, &raw const argument) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}

fn mount_drive(
    device: &str,
    target: &str,
    kind: &str,
    flags: MountFlags,
    options: &std::ffi::CStr,
) -> io::Result<()> {
    fs::create_dir_all(target)?;
    sys::mount(device, target, kind, flags, options).context(format!("mount {device} as {kind}"))
}

/// An overlay's root has the attributes of its upper directory.
fn copy_attributes(from: &Path, to: &Path) -> io::Result<()> {
    let metadata = from.metadata()?;
    std::os::unix::fs::chown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    fs::set_permissions(to, metadata.permissions())?;
    for (name, value) in files::xattrs(from, |name| !name.starts_with(b"trusted.overlay.")) {
        rustix::fs::setxattr(to, name, &value, XattrFlags::empty())?;
    }
    Ok(())
}

fn mount_overlay(lowers: &[String]) -> io::Result<()> {
    fs::create_dir_all(WORK)?;
    fs::create_dir_all(NEW_ROOT)?;
    let overlay = sys::fsopen("overlay", FsOpenFlags::FSOPEN_CLOEXEC)?;
    let layers = lowers.iter().rev().map(|lower| ("lowerdir+", lower.as_str()));
    // With these off the root behaves as under Docker's overlay2, and a disk does not depend on its lower layers.
    let features = ["index", "xino", "metacopy", "redirect_dir"].map(|feature| (feature, "off"));
    for (key, value) in
        layers.chain(features).chain([("source", "overlay"), ("upperdir", UPPER), ("workdir", WORK)])
    {
        sys::fsconfig_set_string(&overlay, key, value).context(format!("{key} (it needs Linux 6.8)"))?;
    }
    sys::fsconfig_create(&overlay)?;
    let mounted = sys::fsmount(&overlay, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?;
    Ok(sys::move_mount(mounted, "", CWD, NEW_ROOT, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?)
}

fn switch_root() -> io::Result<()> {
    std::env::set_current_dir(NEW_ROOT)?;
    sys::mount_move(".", "/").context("move the root")?;
    std::os::unix::fs::chroot(".")?;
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
