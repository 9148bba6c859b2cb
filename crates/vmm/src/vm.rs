//! One running VM.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use aenv_net::Namespace;
use aenv_process::Process;
use aenv_store::Platform;
use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::UnixStream;

use crate::{Origin, Spec, Vmm, file};

/// Only a VMM that hangs takes this long. Saving much memory is the slowest step.
const PATIENCE: Duration = Duration::from_secs(600);
/// Says what started the VM, which after an upgrade is not what the server would start.
const OWNER: &str = "vmm.json";

/// Dropping this leaves the VM running, for [`Vm::adopt`].
pub struct Vm {
    vmm: Arc<dyn Vmm>,
    directory: PathBuf,
    pub(crate) process: Process,
    namespace: Arc<Namespace>,
    platform: Platform,
}

impl Vm {
    /// Makes `directory` and runs a VM in it. A failure leaves no process.
    pub async fn start(
        vmm: Arc<dyn Vmm>,
        directory: &Path,
        namespace: Arc<Namespace>,
        spec: &Spec<'_>,
    ) -> Result<Self> {
        fs::create_dir(directory).with_context(|| format!("create {}", directory.display()))?;
        let platform = crate::platform(&*vmm);
        fs::write(directory.join(OWNER), serde_json::to_vec(&(vmm.name(), &platform))?)?;
        let links = [
            (spec.image, file::IMAGE),
            (spec.disk, file::DISK),
            (spec.memory, file::MEMORY),
            (spec.changes, file::CHANGES),
        ];
        links.iter().try_for_each(|(target, name)| symlink(target, directory.join(name)))?;

        let mut command = vmm.command(spec);
        aenv_process::log_to(command.current_dir(directory).env_clear(), &directory.join(file::LOG))?;
        if let Origin::State(state) = spec.origin {
            symlink(state, directory.join(file::STATE_TO_LOAD))?;
            // The console now belongs to users' code, which could fill the host's disk through it.
            command.stdout(Stdio::null());
            if vmm.reads_state_from_stdin() {
                command.stdin(File::open(state).with_context(|| format!("open {}", state.display()))?);
            }
        }

        let process = namespace.enter(|| Process::spawn(&mut command))?;
        let vm = Self { vmm, directory: directory.into(), process, namespace, platform };
        if let Err(error) = vm.step("start", vm.vmm.start(&vm, spec)).await {
            vm.kill().await;
            return Err(error);
        }
        Ok(vm)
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

    /// Saves a paused VM's memory, and returns its state file.
    pub async fn save(&self) -> Result<PathBuf> {
        let state = self.path(file::STATE_SAVED);
        // The store may have linked the last one, so it must not be written again.
        let _ = fs::remove_file(&state);
        self.step("save", self.vmm.save(self)).await?;
        Ok(state)
    }

    /// When this returns, every write has left the host's caches. Firecracker flushes too, but only logs a failure.
    pub async fn flush_disk(&self) -> Result<()> {
        let disk = self.path(file::DISK);
        tokio::task::spawn_blocking(|| File::open(disk)?.sync_all()).await?.context("flush the disk")
    }

    pub async fn exited(&self) {
        self.process.exited().await;
    }

    pub async fn kill(&self) {
        self.process.kill().await;
    }

    /// What the VMM, and during a boot the guest's console, last printed.
    pub fn last_words(&self) -> String {
        aenv_process::last_words(&self.path(file::LOG))
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.directory.join(name)
    }

    pub(crate) async fn control(&self) -> Result<UnixStream> {
        Ok(self.process.connect(&self.path(file::CONTROL)).await?)
    }

    async fn step(&self, verb: &str, work: impl Future<Output = Result<()>>) -> Result<()> {
        let outcome = tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| Err(anyhow!("it hangs")));
        outcome.map_err(|error| {
            anyhow!("{} could not {verb} the VM: {error:#}. {}", self.vmm.name(), self.last_words())
        })
    }
}
