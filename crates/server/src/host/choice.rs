//! Which VMM runs the guests.

use std::sync::Arc;

use aenv_vmm::{Accelerator, Qemu, Vmm, probe_kvm};
use anyhow::{Context, Result, bail};

use super::firecracker::Search;
use super::{Assets, QEMU};
use crate::config::VmmChoice;

pub(crate) struct Chosen {
    pub(crate) vmm: Arc<dyn Vmm>,
    /// Why Firecracker on KVM was not chosen, unless the settings ruled it out.
    pub(super) fallback_reason: Option<String>,
}

impl Chosen {
    pub(crate) fn announce(self) -> Arc<dyn Vmm> {
        match &self.fallback_reason {
            Some(why) if self.vmm.is_emulated() => tracing::warn!(
                "EMULATING GUESTS WITH QEMU: {why}. Emulation is many times slower than KVM, and a weaker boundary."
            ),
            Some(why) => tracing::warn!("using QEMU: {why}"),
            None => {}
        }
        self.vmm
    }
}

pub(crate) async fn choose_vmm(assets: &Assets, choice: VmmChoice) -> Result<Chosen> {
    let kernel = assets.kernel()?;
    let qemu = |accelerator| {
        let program = aenv_host::find_program(QEMU)
            .context("QEMU is missing: run `aenv setup`, or install qemu-system-x86")?;
        Qemu::new(program, accelerator)
    };
    let search = Search::run(assets);
    let is_outdated = choice == VmmChoice::Auto && search.found_only_unusable();
    let (on_kvm, fallback_reason): (Arc<dyn Vmm>, _) = match (choice, search.require()) {
        // KVM is not tested if the settings name Firecracker. Booting the first base snapshot shows whether it works.
        (VmmChoice::Firecracker, firecracker) => {
            return Ok(Chosen { vmm: Arc::new(firecracker?), fallback_reason: None });
        }
        (VmmChoice::Auto, Ok(firecracker)) => (Arc::new(firecracker), None),
        (VmmChoice::Auto, Err(why)) => {
            (Arc::new(qemu(Accelerator::Kvm).with_context(|| why.to_string())?), Some(why.to_string()))
        }
        (VmmChoice::Qemu, _) => (Arc::new(qemu(Accelerator::Kvm)?), None),
    };
    match probe_kvm(&*on_kvm, &kernel, assets.root()).await {
        // This host is meant to run Firecracker, and QEMU could restore none of the memory that was captured here.
        Ok(()) if is_outdated => bail!("{}, or serve with --vmm qemu", fallback_reason.unwrap_or_default()),
        Ok(()) => Ok(Chosen { vmm: on_kvm, fallback_reason }),
        Err(error) => {
            let emulator = qemu(Accelerator::Emulation).with_context(|| format!("{error:#}"))?;
            Ok(Chosen { vmm: Arc::new(emulator), fallback_reason: Some(format!("{error:#}")) })
        }
    }
}

/// Fails if an outdated Firecracker would keep a server from starting.
pub(crate) async fn check_firecracker(assets: &Assets, choice: VmmChoice) -> Result<()> {
    if Search::run(assets).found_only_unusable() {
        choose_vmm(assets, choice).await?;
    }
    Ok(())
}
