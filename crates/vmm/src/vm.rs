//! One running VM.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_net::Namespace;
use aenv_process::{Mapping, Process};
use aenv_store::Platform;
use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::UnixStream;

use crate::{Guest, Origin, Size, Spec, Vmm, file};

/// Only a VMM that hangs takes this long. Saving much memory is the slowest step.
const PATIENCE: Duration = Duration::from_secs(600);
/// Says what started the VM, which after an upgrade is not what the server would start.
const OWNER: &str = "vmm.json";

/// Dropping this leaves the VM running, for [`Vm::adopt`].
pub struct Vm {
    vmm: Arc<dyn Vmm>,
    directory: PathBuf,
    process: Process,
    namespace: Arc<Namespace>,
    platform: Platform,
}

pub struct Saved {
    pub state: PathBuf,
    /// The guest's memory, if the VMM has left its changes for the caller to copy.
    pub unwritten: Option<Mapping>,
}

impl Vm {
    /// Makes `directory` and starts a VMM in it, which waits for [`Self::load`].
    pub fn spawn(
        vmm: Arc<dyn Vmm>,
        directory: &Path,
        namespace: Arc<Namespace>,
        size: Size,
        boots: Option<&Guest>,
    ) -> Result<Self> {
        fs::create_dir(directory).with_context(|| format!("create {}", directory.display()))?;
        let platform = crate::platform(&*vmm);
        fs::write(directory.join(OWNER), serde_json::to_vec(&(vmm.name(), &platform))?)?;
        let mut command = vmm.command(size, boots);
        aenv_process::log_to(command.current_dir(directory).env_clear(), &directory.join(file::LOG))?;
        if boots.is_none() {
            // The console will belong to users' code, which could fill the host's disk through it.
            command.stdout(Stdio::null()).stdin(File::create_new(directory.join(file::STATE_TO_LOAD))?);
        }
        let process = namespace.enter(|| Process::spawn(&mut command))?;
        // Should the kernel ever have to kill for memory, one sandbox is less to lose than a server.
        let _ = fs::write(process.proc_file("oom_score_adj"), "500");
        Ok(Self { vmm, directory: directory.into(), process, namespace, platform })
    }

    pub async fn settle(&self) -> Result<()> {
        self.step("start", self.vmm.settle(self)).await
    }

    /// The VMM's working directory moves with it.
    pub fn move_to(&mut self, directory: &Path) -> Result<()> {
        fs::rename(&self.directory, directory).with_context(|| format!("create {}", directory.display()))?;
        self.directory = directory.into();
        Ok(())
    }

    /// The guest then waits for [`Self::start`].
    pub async fn load(&self, spec: &Spec<'_>) -> Result<()> {
        let links = [
            (spec.image, file::IMAGE),
            (spec.disk, file::DISK),
            (spec.memory, file::MEMORY),
            (spec.changes, file::CHANGES),
        ];
        links.iter().try_for_each(|(target, name)| symlink(target, self.path(name)))?;
        if let Origin::State(state) = spec.origin {
            // Not truncated, which would make ext4 write it out when it is closed.
            File::options().write(true).open(self.path(file::STATE_TO_LOAD))?.write_all(state)?;
        }
        self.step("load", self.vmm.load(self, spec)).await
    }

    pub async fn start(&self, origin: Origin<'_>) -> Result<()> {
        self.step("start", self.vmm.start(self, origin)).await
    }

    /// The VM that an earlier server left running in `directory`, if any.
    pub async fn adopt(vmm: Arc<dyn Vmm>, directory: &Path) -> Result<Option<Self>> {
        let Some(process) = Process::listening_on(&directory.join(file::CONTROL)).await? else {
            return Ok(None);
        };
        let (owner, platform): (String, _) = serde_json::from_slice(&fs::read(directory.join(OWNER))?)?;
        ensure!(owner == vmm.name(), "sandboxes still run under {owner}: serve with --vmm {owner}");
        let namespace = Arc::new(Namespace::open(&process.proc_file("ns/net"))?);
        Ok(Some(Self { vmm, directory: directory.into(), process, namespace, platform }))
    }

    /// Ends any VM in `directory`, and removes that.
    pub async fn remove(directory: &Path) -> Result<()> {
        if let Some(process) = Process::listening_on(&directory.join(file::CONTROL)).await? {
            process.kill().await;
        }
        if directory.exists() {
            fs::remove_dir_all(directory)?;
        }
        Ok(())
    }

    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    pub fn namespace(&self) -> &Arc<Namespace> {
        &self.namespace
    }

    pub async fn pause(&self) -> Result<()> {
        self.step("pause", self.vmm.pause(self)).await
    }

    /// Does nothing to a VM that runs.
    pub async fn resume(&self) -> Result<()> {
        self.step("resume", self.vmm.resume(self)).await
    }

    pub async fn set_balloon(&self, size: Size, mib: u32) -> Result<()> {
        self.step("squeeze", self.vmm.set_balloon(self, size, mib)).await
    }

    /// The VMM's directory in `/proc`.
    pub fn process(&self) -> PathBuf {
        self.process.proc_file("")
    }

    pub fn memory(&self) -> std::io::Result<Mapping> {
        self.process.mapping_of(&self.path(file::MEMORY))
    }

    /// For a paused VM.
    pub async fn save(&self) -> Result<Saved> {
        let state = self.path(file::STATE_SAVED);
        // The store may have linked the last one, so it must not be written again.
        let _ = fs::remove_file(&state);
        Ok(Saved { state, unwritten: self.step("save", self.vmm.save(self)).await? })
    }

    /// When this returns, every write has left the host's caches. Firecracker flushes too, but only logs a failure.
    pub async fn flush_disk(&self) -> Result<()> {
        let disk = self.path(file::DISK);
        tokio::task::spawn_blocking(|| File::open(disk)?.sync_all()).await?.context("flush the disk")
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub fn has_exited(&self) -> bool {
        self.process.has_exited()
    }

    /// Kills it, and does not wait.
    pub fn doom(&self) {
        self.process.doom();
    }

    pub async fn kill(&self) {
        self.process.kill().await;
    }

    /// What the VMM, and during a boot the guest's console, last printed.
    pub fn last_words(&self) -> String {
        let words = aenv_process::last_words(&self.path(file::LOG));
        words
            .lines()
            .filter(|line| !line.contains("QEMU waiting for connection"))
            .collect::<Vec<_>>()
            .join("\n")
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub(crate) async fn control(&self) -> Result<UnixStream> {
        Ok(self.process.connect(&self.path(file::CONTROL)).await?)
    }

    async fn step<T>(&self, verb: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(anyhow!("it hangs")));
        outcome.map_err(|error| {
            anyhow!("{} could not {verb} the VM: {error:#}. {}", self.vmm.name(), self.last_words())
        })
    }
}
