//! The files in a VMM's working directory. Snapshots record paths, so every VM uses the same names.

pub(crate) const KERNEL: &str = "kernel";
pub(crate) const INITRAMFS: &str = "initramfs";
pub(crate) const IMAGE: &str = "image";
pub(crate) const DISK: &str = "disk";
pub(crate) const MEMORY: &str = "memory";
pub(crate) const CHANGES: &str = "changes";
/// A sparse file of dirty pages, for as many as fit in the jail's tmpfs.
pub(crate) const DUMP: &str = "dump";
/// This file is also the VMM's standard input.
pub(crate) const STATE_TO_LOAD: &str = "state.in";
pub(crate) const STATE_SAVED: &str = "state.out";
pub(crate) const CONTROL: &str = "control";
pub(crate) const LOG: &str = "log";
