//! The interface that Firecracker and QEMU both implement.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use aenv_host::{Mapping, Process};
use aenv_sync::blocking;
use anyhow::Result;
use async_trait::async_trait;
use tokio::net::UnixStream;

use crate::file;
use crate::jail::Breakpoint;
use crate::spec::{Origin, Size, Spec};

#[async_trait]
pub trait Vmm: Send + Sync {
    fn name(&self) -> &'static str;
    fn program(&self) -> &Path;
    /// The files and directories that the VMM needs in its jail, besides its program and libraries.
    fn resources(&self) -> Vec<PathBuf>;
    fn opens_memory_to_write(&self) -> bool;
    /// Whether it maps the guest's memory and reads from it in one step, so that an overlay needs a breakpoint.
    fn needs_breakpoint(&self) -> bool;
    fn is_emulated(&self) -> bool;
    /// Whether a guest's monotonic clock can be moved on when it is loaded. Otherwise it stands still until then.
    fn can_advance_clock(&self) -> bool;
    /// Saved state can be loaded only by a VMM of the same format.
    fn state_format(&self) -> &str;

    /// Boots `kernel` with no devices, so that it panics for lack of a root filesystem and the VMM exits.
    fn probe_command(&self, kernel: &Path, directory: &Path) -> Result<Command>;
    /// Starts a VMM that waits for [`Self::load`]. It needs no drives or memory yet, so it can be started in advance.
    fn command(&self, size: Size, boots: bool) -> Command;
    /// Waits until the VMM accepts commands.
    async fn wait_until_ready(&self, vm: &Instance) -> Result<()>;
    /// Gives the VMM its drives, its memory and any saved state. The guest does not run yet.
    async fn load(&self, vm: &Instance, spec: &Spec<'_>) -> Result<()>;
    /// Lets the guest run for the first time.
    async fn start(&self, vm: &Instance, origin: Origin<'_>) -> Result<()>;
    /// Asks the guest to give up `mib` of its memory. The guest deflates the balloon before it would run out.
    async fn set_balloon(&self, vm: &Instance, size: Size, mib: u32) -> Result<()>;
    async fn pause(&self, vm: &Instance) -> Result<()>;
    async fn resume(&self, vm: &Instance) -> Result<()>;
    /// Writes a paused VM's state. If it `may_dump`, it may leave dirty pages in its dump, which must not exist yet.
    async fn save(&self, vm: &Instance, may_dump: bool) -> Result<DirtyPages>;
}

/// Where [`Vmm::save`] leaves the pages that have changed since the VM was last saved or loaded.
pub enum DirtyPages {
    /// The VMM has written them to [`Spec::changes`], or to its dump.
    Written,
    /// The caller must copy them out of the VMM's memory.
    InProcess,
}

/// A running VMM.
pub struct Instance {
    pub(crate) process: Process,
    pub(crate) workdir: File,
    /// The load takes this.
    pub(crate) breakpoint: Mutex<Option<Breakpoint>>,
}

impl Instance {
    /// The path to one of the VMM's files from outside its jail.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        aenv_host::path_in(&self.workdir, name)
    }

    /// Call this once the VMM has mapped the guest's memory, and before it uses any of it.
    pub(crate) async fn write_overlay(&self, spec: &Spec<'_>) -> io::Result<()> {
        let Some(pages) = spec.overlay.clone() else { return Ok(()) };
        let memory = Mapping::find(&self.process, spec.memory).await?;
        blocking(move || memory.write(&pages)).await
    }

    pub(crate) async fn connect(&self) -> io::Result<UnixStream> {
        self.process.connect(&self.path(file::CONTROL)).await
    }
}
