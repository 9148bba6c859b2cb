//! Which VMM runs the guests.

use std::sync::Arc;

use aenv_vmm::{Accelerator, Firecracker, Qemu, Vmm, prove_kvm};
use anyhow::{Context, Result};

use super::{Assets, QEMU};
use crate::config::VmmChoice;

const NO_FIRECRACKER: &str = "Firecracker is missing: run `aenv setup`, or put `firecracker` on PATH";

pub(crate) struct Chosen {
    pub(crate) vmm: Arc<dyn Vmm>,
    /// Why this is less than Firecracker on KVM.
    pub(super) shortfall: Option<String>,
}

impl Chosen {
    pub(crate) fn announce(self) -> Arc<dyn Vmm> {
        match &self.shortfall {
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
        let program = aenv_process::find_program(QEMU)
            .context("QEMU is missing: run `aenv setup`, or install qemu-system-x86")?;
        Qemu::new(program, accelerator)
    };
    let (on_kvm, shortfall): (Arc<dyn Vmm>, _) = match (choice, assets.firecracker()) {
        // Whoever names it vouches for KVM, and the first blank shows whether they were right.
        (VmmChoice::Firecracker, program) => {
            return Ok(Chosen {
                vmm: Arc::new(Firecracker::new(program.context(NO_FIRECRACKER)?)?),
                shortfall: None,
            });
        }
        (VmmChoice::Auto, Some(program)) => (Arc::new(Firecracker::new(program)?), None),
        (VmmChoice::Auto, None) => (Arc::new(qemu(Accelerator::Kvm)?), Some(NO_FIRECRACKER.into())),
        (VmmChoice::Qemu, _) => (Arc::new(qemu(Accelerator::Kvm)?), None),
    };
    match prove_kvm(&*on_kvm, &kernel, assets.root()).await {
        Ok(()) => Ok(Chosen { vmm: on_kvm, shortfall }),
        Err(error) => {
            let emulator = qemu(Accelerator::Emulation).with_context(|| format!("{error:#}"))?;
            Ok(Chosen { vmm: Arc::new(emulator), shortfall: Some(format!("{error:#}")) })
        }
    }
}
