//! Firecracker and QEMU behind one trait.
//!
//! A VM is a directory, a VMM process in a [`Jail`], and a network namespace.

mod backend;
mod console;
mod cpu;
mod exit;
mod file;
mod firecracker;
mod initramfs;
mod jail;
mod probe;
mod qemu;
mod qmp;
mod record;
mod spec;
mod vm;

pub use crate::backend::Vmm;
pub use crate::cpu::{cpu_info, platform};
pub use crate::exit::Exit;
pub use crate::firecracker::Firecracker;
pub use crate::initramfs::{initramfs, initramfs_addition};
pub use crate::jail::{Jail, check_cgroups};
pub use crate::probe::probe_kvm;
pub use crate::qemu::{Accelerator, Qemu};
pub use crate::spec::{Guest, KERNEL_ARGUMENTS, Origin, Size, Spec};
pub use crate::vm::{Saved, Vm};
