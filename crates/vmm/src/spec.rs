//! What a VM is started with, whichever VMM runs it.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_host::Pages;
use aenv_types::{DiskRate, Shape};
use serde::{Deserialize, Serialize};

/// Huge pages are opt-in, because each one that a guest touches costs the host, and the next capture, 2 MiB.
/// The per-CPU free lists are short, because the balloon cannot return the pages that wait in them.
/// Proactive compaction, frequent statistics and the watchdog are off: they wake an idle guest four times a second.
pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet panic=-1 pci=off audit=0 cryptomgr.notests no_timer_check \
    transparent_hugepage=madvise sysctl.vm.percpu_pagelist_high_fraction=512 \
    sysctl.vm.compaction_proactiveness=0 sysctl.vm.stat_interval=10 nowatchdog";

pub struct Guest {
    /// An uncompressed ELF kernel.
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    /// The kernel's `lib/modules/RELEASE`, unless it has everything built in.
    pub modules: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Size {
    pub vcpus: u32,
    pub memory_mib: u32,
}

impl From<Shape> for Size {
    fn from(Shape { vcpus, memory_mib, .. }: Shape) -> Self {
        Self { vcpus, memory_mib }
    }
}

#[derive(Clone, Copy)]
pub enum Origin<'a> {
    Boot(&'a Guest),
    /// The state that an earlier VM saved. If the VM has `slept` since, its clocks are moved on by that time.
    State {
        state: &'a [u8],
        slept: Option<Duration>,
    },
}

pub struct Spec<'a> {
    pub origin: Origin<'a>,
    pub size: Size,
    pub image: &'a Path,
    pub disk: &'a Path,
    /// The VMM maps this file privately, so it never changes.
    pub memory: &'a Path,
    /// The pages in which the guest's memory differs from that file. See [`crate::Vm::takes_overlay`].
    pub overlay: Option<Arc<Pages>>,
    /// Where the VMM may write dirty pages when it saves, each at its offset in memory.
    pub changes: &'a Path,
    /// If this is `None`, the VM keeps the limits that it was saved with.
    pub disk_rate: Option<DiskRate>,
    /// Those limits, if they are known. A VMM that keeps them in its state need not set them again.
    pub saved_disk_rate: Option<DiskRate>,
}
