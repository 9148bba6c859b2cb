//! Whether KVM can run the guest kernel. An open `/dev/kvm` proves nothing: some kinds of KVM run only special kernels.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use aenv_host::{Process, boot_id};
use anyhow::{Context, Result, ensure};

use crate::backend::Vmm;
use crate::cpu::cpu_info;
use crate::file;

const WORKS: &str = "KVM works";

/// Boots `kernel` on `vmm`. The result is kept in the directory `cache` until the host reboots or either file changes.
pub async fn probe_kvm(vmm: &dyn Vmm, kernel: &Path, cache: &Path) -> Result<()> {
    File::options().read(true).write(true).open("/dev/kvm").context("cannot open /dev/kvm")?;
    let stamp = |path: &Path| path.metadata().and_then(|file| Ok((file.len(), file.modified()?)));
    let key = format!("{} {:?} {:?}\n", boot_id()?.trim(), stamp(vmm.program())?, stamp(kernel)?);

    let record = cache.join(format!("kvm-{}", vmm.name()));
    let cached = fs::read_to_string(&record).unwrap_or_default();
    let verdict = match cached.strip_prefix(&key) {
        Some(verdict) => verdict,
        None => {
            let verdict = boot(vmm, kernel).await?;
            // If the cache is read-only, the next call just boots again.
            let _ = fs::write(&record, key + verdict);
            verdict
        }
    };
    ensure!(verdict == WORKS, "{verdict} (delete {} to try again)", record.display());
    Ok(())
}

async fn boot(vmm: &dyn Vmm, kernel: &Path) -> Result<&'static str> {
    // With hardware virtualization, only an emulated host is slow. Without it, a boot is either quick or hangs.
    let has_hardware = cpu_info("flags").split(' ').any(|flag| matches!(flag, "vmx" | "svm"));
    let timeout = Duration::from_secs(if has_hardware { 60 } else { 5 });

    let directory = tempfile::tempdir()?;
    let mut command = vmm.probe_command(kernel, directory.path())?;
    let log = directory.path().join(file::LOG);
    aenv_host::log_to(&mut command, &log)?;
    let process = Process::spawn(&mut command)?;
    let _ = tokio::time::timeout(timeout, process.exited()).await;
    process.kill().await;
    let booted = String::from_utf8_lossy(&fs::read(log)?).contains("Unable to mount root fs");
    Ok(if booted { WORKS } else { "this host's KVM does not boot the guest kernel" })
}
