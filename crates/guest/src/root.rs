//! Turns a restored base snapshot into a sandbox: stacks the image's layers and the disk, and makes that the root.

use std::fs::{self, File};
use std::io;
use std::os::fd::OwnedFd;

use aenv_guest_protocol::control::{Addition, Mount};
use rustix::mount::{self as sys, MountFlags};

use crate::additions::Stacked;
use crate::boot::KERNEL_MOUNTS;
use crate::disk::Upper;
use crate::error::Context;
use crate::images::{Images, LAYERS};
use crate::overlay::{self, DISK, EMPTY, UPPER};
use crate::{modules, os};

const WORK: &str = "/disk/work";
const NEW_ROOT: &str = "/sysroot";

pub(crate) struct Assembled {
    pub(crate) disk: File,
    pub(crate) images: Images,
    /// Whether no sandbox has used the disk with these layers.
    pub(crate) is_new: bool,
    pub(crate) uppers: Vec<Upper>,
    pub(crate) new_layers: Vec<OwnedFd>,
}

pub(crate) fn assemble(request: &Mount) -> io::Result<Assembled> {
    let images = Images::open(find_drive(true)?)?;
    let disk = find_drive(false)?;
    let (mut lowers, mut additions) = (Vec::new(), Vec::new());
    for layers in request.layers.chunk_by(|_, next| next.added.is_none()) {
        let mount = |layer| images.mount(layer, |number| format!("{LAYERS}/{number}"));
        let mount_all = || layers.iter().map(mount).collect::<io::Result<Vec<_>>>();
        match layers[0].added.clone() {
            None => lowers = mount_all()?,
            Some(Addition { path: None, name }) => images.add(&name, layers),
            Some(Addition { path: Some(path), name }) => additions.push((path, name, mount_all()?)),
        }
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

    let (mut uppers, new_layers) = stacked.finish()?;
    uppers.push(Upper { place: "/".into(), name: "upper".into() });
    if let Some(layer) = &request.modules {
        images.mount(layer, |_| modules::TREE.into())?;
        modules::load_on_demand()?;
    }
    Ok(Assembled { disk, images, is_new, uppers, new_layers })
}

/// The VMMs number drives differently, but only the image is read-only.
fn find_drive(read_only: bool) -> io::Result<String> {
    let is_it = |name: &&str| {
        fs::read(format!("/sys/block/{name}/ro")).is_ok_and(|flag| flag.starts_with(b"1") == read_only)
    };
    let name = ["vda", "vdb"].into_iter().find(is_it);
    name.map(|name| format!("/dev/{name}")).ok_or_else(|| io::Error::other("a drive is missing"))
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
