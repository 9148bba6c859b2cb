//! Firecracker and QEMU behind one trait.
//!
//! A VM is a directory, a process in a [`Jail`], and a network namespace. The VMM knows its files only by the fixed
//! names in [`file`], because a snapshot records paths.

mod console;
mod cpu;
mod exit;
mod firecracker;
mod initramfs;
mod jail;
mod probe;
mod qemu;
mod qmp;
mod record;
mod vm;

use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_host::Mapping;
use aenv_types::Shape;
use anyhow::Result;
use async_trait::async_trait;
use serde::{Deserialize, Serialize};

pub use crate::cpu::{cpu_info, platform};
pub use crate::exit::Exit;
pub use crate::firecracker::Firecracker;
pub use crate::initramfs::initramfs;
pub use crate::jail::{Jail, check_cgroups};
pub use crate::probe::prove_kvm;
pub use crate::qemu::{Accelerator, Qemu};
pub use crate::vm::{Saved, Vm};

/// The names in a VMM's working directory.
mod file {
    pub(crate) const KERNEL: &str = "kernel";
    pub(crate) const INITRAMFS: &str = "initramfs";
    pub(crate) const IMAGE: &str = "image";
    pub(crate) const DISK: &str = "disk";
    pub(crate) const MEMORY: &str = "memory";
    pub(crate) const CHANGES: &str = "changes";
    /// Also the VMM's standard input.
    pub(crate) const STATE_TO_LOAD: &str = "state.in";
    pub(crate) const STATE_SAVED: &str = "state.out";
    pub(crate) const CONTROL: &str = "control";
    pub(crate) const LOG: &str = "log";
}

/// Huge pages only on request: each one that a guest touches costs the host, and the next capture, 2 MiB.
/// Short per-CPU free lists, because the balloon cannot return the pages that wait in them.
/// No compaction unasked, few statistics and no watchdog: their timers wake an idle guest four times a second.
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
    /// What [`Vm::save`] gave.
    State(&'a [u8]),
}

pub struct Spec<'a> {
    pub origin: Origin<'a>,
    pub size: Size,
    pub image: &'a Path,
    pub disk: &'a Path,
    /// Mapped privately, so it never changes.
    pub memory: &'a Path,
    /// Where [`Vm::save`] may write pages, each at its offset in memory.
    pub changes: &'a Path,
    /// With none, the VM keeps what it was saved with.
    pub disk_rate: Option<DiskRate>,
}

/// The most that a guest may read from and write to each drive in a second. Zero is no limit.
#[derive(Clone, Copy, Debug)]
pub struct DiskRate {
    pub bytes: u64,
    pub requests: u32,
}

#[async_trait]
pub trait Vmm: Send + Sync {
    fn name(&self) -> &'static str;
    fn program(&self) -> &Path;
    /// The files and directories that it needs, besides its program and that one's libraries.
    fn resources(&self) -> Vec<PathBuf>;
    fn opens_memory_to_write(&self) -> bool;
    fn is_emulated(&self) -> bool;
    /// Saved state loads only where this is the same.
    fn state_format(&self) -> &str;

    /// Boots `kernel` with no devices, so that it panics for want of a root and the VMM exits.
    fn probe_command(&self, kernel: &Path, directory: &Path) -> Result<Command>;
    /// The VMM then waits, and needs none of its files yet. So one that restores can be started ahead of its use.
    fn command(&self, size: Size, boots: bool) -> Command;
    /// Returns once the VMM takes commands.
    async fn settle(&self, vm: &Vm) -> Result<()>;
    /// Takes a VMM that [`Self::command`] started to a guest that is about to run.
    async fn load(&self, vm: &Vm, spec: &Spec<'_>) -> Result<()>;
    /// Lets the guest run for the first time.
    async fn start(&self, vm: &Vm, origin: Origin<'_>) -> Result<()>;
    /// Asks the guest to give up `mib` of its memory. It takes that back before it would run out.
    async fn set_balloon(&self, vm: &Vm, size: Size, mib: u32) -> Result<()>;
    async fn pause(&self, vm: &Vm) -> Result<()>;
    async fn resume(&self, vm: &Vm) -> Result<()>;
    /// Writes a paused VM's state. It also writes at least the pages that changed since the VM was last saved or
    /// loaded, or else says where they are.
    async fn save(&self, vm: &Vm) -> Result<Option<Mapping>>;
}
