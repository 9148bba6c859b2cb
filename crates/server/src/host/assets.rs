//! The layout of the directory that `aenv setup` fills.

use std::path::{Path, PathBuf};

use aenv_client::local::variable;
use aenv_vmm::Guest;
use anyhow::{Result, ensure};

use crate::home::Home;

const AGENT: &[u8] = include_bytes!(env!("AENV_GUEST"));

pub(crate) struct Assets(PathBuf);

/// This and the next two are names within [`Assets::kernel_directory`].
pub(super) const VMLINUX: &str = "vmlinux";
/// The modules that the agent loads, uncompressed, in the order of their names.
pub(super) const BOOT_MODULES: &str = "boot";
/// Holds one directory, named for the release, with all the modules.
pub(super) const MODULES: &str = "lib/modules";

impl Assets {
    /// The directory is `$AENV_ASSETS`, or else in the home.
    pub(crate) fn of(home: &Home) -> Self {
        let chosen = variable("AENV_ASSETS").and_then(|path| std::path::absolute(path).ok());
        Self(chosen.unwrap_or_else(|| home.root().join("assets")))
    }

    pub(super) fn root(&self) -> &Path {
        &self.0
    }

    pub(super) fn kernel_directory(&self) -> PathBuf {
        self.0.join("kernel")
    }

    pub(crate) fn kernel(&self) -> Result<PathBuf> {
        let path = self.kernel_directory().join(VMLINUX);
        ensure!(path.exists(), "there is no guest kernel in {}: run `aenv setup`", self.0.display());
        Ok(path)
    }

    /// Describes what guests boot, and writes their `initramfs`. Without the balloon's driver a guest returns no memory.
    pub(crate) fn guest(&self, initramfs: PathBuf, has_balloon: bool) -> Result<Guest> {
        let kernel = self.kernel()?;
        super::kernel::update_drivers(self)?;
        let archive = aenv_vmm::initramfs(AGENT, &self.boot_modules(has_balloon)?);
        // The file is replaced in one step, because during a reload the old worker may be booting from it.
        if !std::fs::read(&initramfs).is_ok_and(|old| old == archive) {
            let partial = initramfs.with_extension("partial");
            std::fs::write(&partial, archive).and_then(|()| std::fs::rename(&partial, &initramfs))?;
        }
        Ok(Guest { kernel, initramfs, modules: self.modules() })
    }

    fn boot_modules(&self, has_balloon: bool) -> Result<Vec<Vec<u8>>> {
        let entries = std::fs::read_dir(self.kernel_directory().join(BOOT_MODULES))?;
        let mut paths = entries.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        paths.retain(|path| {
            has_balloon || !path.file_name().unwrap_or_default().to_string_lossy().contains("balloon")
        });
        paths.sort();
        paths.iter().map(|path| Ok(std::fs::read(path)?)).collect()
    }

    pub(super) fn modules(&self) -> Option<PathBuf> {
        Some(std::fs::read_dir(self.kernel_directory().join(MODULES)).ok()?.next()?.ok()?.path())
    }

    pub(super) fn own_firecracker(&self) -> PathBuf {
        self.0.join("firecracker")
    }
}
