//! `aenv setup`.

use aenv_host::apt;
use anyhow::{Context, Result};

use super::{Assets, QEMU, choose_vmm, firecracker, kernel};
use crate::SetupFlags;
use crate::config::VmmChoice;
use crate::home::Home;

/// Fetches whatever is missing of the host's tools, the guest kernel and a VMM.
pub(crate) async fn setup(home: &Home, flags: SetupFlags) -> Result<()> {
    let assets = Assets::of(home);
    std::fs::create_dir_all(assets.root()).with_context(|| {
        format!("cannot make {}: run as root, or choose another --home", assets.root().display())
    })?;
    apt::require(&[("mkfs.ext4", "e2fsprogs"), ("depmod", "kmod"), ("xz", "xz-utils"), ("nft", "nftables")])?;
    match flags.kernel {
        Some(image) => kernel::install(&assets, &image, flags.modules.as_deref())?,
        None if assets.kernel().is_err() => kernel::install_packaged(&assets)?,
        None => kernel::update_drivers(&assets)?,
    }
    if firecracker::Search::run(&assets).usable.is_none()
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
