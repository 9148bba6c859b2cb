//! What the server needs of its host: fetching a kernel and a VMM, checking them, and choosing the VMM.

mod assets;
mod choice;
mod doctor;
mod firecracker;
mod kernel;
mod probes;
mod service;
mod setup;
mod slow_starts;

pub(crate) use self::assets::Assets;
pub(crate) use self::choice::{check_firecracker, choose_vmm};
pub(crate) use self::doctor::doctor;
pub(crate) use self::probes::hardware;
pub(crate) use self::service::reexec_with_service_variables;
pub(crate) use self::setup::setup;

const QEMU: &str = "qemu-system-x86_64";
