//! Whether KVM can run the guest kernel. An open `/dev/kvm` proves nothing: some kinds of KVM run only special kernels.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use aenv_host::Process;
use anyhow::{Context, Result, anyhow};

use crate::{Vmm, cpu_info, file};

/// Boots `kernel` on `vmm`. The verdict is kept in `memory`, a directory, until the host or either file changes.
pub async fn prove_kvm(vmm: &dyn Vmm, kernel: &Path, memory: &Path) -> Result<()> {
    File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
    let stamp = |path: &Path| path.metadata().and_then(|file| Ok((file.len(), file.modified()?)));
    let host_boot = fs::read_to_string("/proc/sys/kernel/random/boot_id")?;
    let question = format!("{} {:?} {:?}\n", host_boot.trim(), stamp(vmm.program())?, stamp(kernel)?);

    let record = memory.join(format!("kvm-{}", vmm.name()));
    let remembered =
        fs::read_to_string(&record).ok().and_then(|text| Some(text.strip_prefix(&question)?.to_owned()));
    let verdict = match remembered {
        Some(verdict) => verdict,
        None => {
            let verdict = boot(vmm, kernel).await?;
            // Read-only assets cost only another boot next time.
            let _ = fs::write(&record, question + verdict);
            verdict.to_owned()
        }
    };
    if verdict == WORKS {
        Ok(())
    } else {
        Err(anyhow!("{verdict} (delete {} to try again)", record.display()))
    }
}

const WORKS: &str = "KVM works";

async fn boot(vmm: &dyn Vmm, kernel: &Path) -> Result<&'static str> {
    // With the CPU's help only a nested, emulated host is slow. Without it, a boot is quick or never ends.
    let has_hardware = cpu_info("flags").split(' ').any(|flag| matches!(flag, "vmx" | "svm"));
    let patience = Duration::from_secs(if has_hardware { 60 } else { 5 });

    let directory = tempfile::tempdir()?;
    let (mut command, log) = (vmm.probe_command(kernel, directory.path())?, directory.path().join(file::LOG));
    aenv_host::log_to(&mut command, &log)?;
    let process = Process::spawn(&mut command)?;
    let _ = tokio::time::timeout(patience, process.exited()).await;
    process.kill().await;
    let booted = String::from_utf8_lossy(&fs::read(log)?).contains("Unable to mount root fs");
    Ok(if booted { WORKS } else { "this host's KVM does not boot the guest kernel" })
}
