//! What the server needs of its host: fetching it, checking it and choosing among it.

mod assets;
mod choice;
mod doctor;
mod firecracker;
mod kernel;
mod probes;
mod service;

use aenv_process::{HostMemory, apt};
use aenv_vmm::cpu_info;
use anyhow::{Context, Result};

pub(crate) use self::assets::Assets;
pub(crate) use self::choice::choose_vmm;
pub(crate) use self::doctor::doctor;
pub(crate) use self::service::take_the_services_variables;
use crate::SetupFlags;
use crate::config::VmmChoice;
use crate::home::Home;

const QEMU: &str = "qemu-system-x86_64";

/// For reports of measurements.
pub(crate) fn hardware() -> String {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let memory = HostMemory::read().ok().and_then(|all| Some(all.first()?.total)).unwrap_or(0) >> 30;
    let is_virtual = cpu_info("flags").split(' ').any(|flag| flag == "hypervisor");
    let (model, kernel) = (cpu_info("model name"), std::fs::read_to_string("/proc/sys/kernel/osrelease"));
    let kind = if is_virtual { ", itself a virtual machine" } else { "" };
    format!("{model}, {cpus} CPUs, {memory} GiB, Linux {}{kind}", kernel.unwrap_or_default().trim())
}

/// `aenv setup`. It fetches only what is missing.
pub(crate) async fn setup(home: &Home, flags: SetupFlags) -> Result<()> {
    let assets = Assets::of(home);
    std::fs::create_dir_all(assets.root()).with_context(|| {
        format!("cannot make {}: run as root, or choose another --home", assets.root().display())
    })?;
    apt::require(&[("mkfs.ext4", "e2fsprogs"), ("depmod", "kmod"), ("xz", "xz-utils"), ("nft", "nftables")])?;
    match flags.kernel {
        Some(image) => kernel::install(&assets, &image, flags.modules.as_deref())?,
        None if assets.kernel().is_err() => kernel::install_packaged(&assets)?,
        None => {}
    }
    if assets.firecracker().is_none()
        && let Err(error) = firecracker::download(&assets).await
    {
        eprintln!("Firecracker is not installed: {error:#}");
    }
    if choose_vmm(&assets, VmmChoice::Auto).await.is_err() {
        apt::require(&[(QEMU, "qemu-system-x86")])?;
    }
    let vmm = choose_vmm(&assets, VmmChoice::Auto).await?.announce();
    eprintln!("Ready: `aenv serve` will use {}, with the kernel in {}.", vmm.name(), assets.root().display());
    Ok(())
}
