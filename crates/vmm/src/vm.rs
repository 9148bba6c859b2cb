//! One running VM.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_host::{Mapping, Process};
use aenv_net::Namespace;
use aenv_sync::{blocking, lock};
use aenv_types::Platform;
use anyhow::{Context, Result, anyhow, ensure};
use tokio::task::{JoinHandle, spawn_blocking};

use crate::backend::{DirtyPages, Instance, Vmm};
use crate::console::{self, Console};
use crate::exit::Exit;
use crate::jail::{self, Jail, WORKDIR};
use crate::record::{self, Record};
use crate::spec::{Guest, Origin, Size, Spec};
use crate::{cpu, file};

/// Only a VMM that hangs takes this long. Saving much memory is the slowest step.
const STEP_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_STATE: u64 = 16 << 20;
/// The size of a jail's tmpfs. It bounds a dump, and so the work that is wasted when one does not fit.
const ROOM: u64 = 24 << 20;
/// This also holds a copy of the kernel.
const ROOM_TO_BOOT: u64 = 256 << 20;

/// Dropping this leaves the VM running, for [`Vm::adopt`].
pub struct Vm {
    vmm: Arc<dyn Vmm>,
    directory: PathBuf,
    instance: Instance,
    /// Without a jail, the VMM's working directory is `directory`.
    is_jailed: bool,
    console: Console,
    namespace: Arc<Namespace>,
    platform: Platform,
    /// The task that moves the VMM to its control group. It is slow, and only [`Self::start`] has to wait for it.
    confining: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

pub struct Saved {
    pub state: Vec<u8>,
    /// The guest's memory, if the caller has to copy the dirty pages out of it.
    pub unwritten: Option<Mapping>,
}

impl Vm {
    /// Makes `directory` and starts a VMM, which waits for [`Self::load`]. After a failure, [`Self::remove`] ends it.
    pub fn spawn(
        vmm: Arc<dyn Vmm>,
        jail: Option<&Jail>,
        directory: &Path,
        namespace: Arc<Namespace>,
        size: Size,
        boots: Option<&Guest>,
    ) -> Result<Self> {
        fs::create_dir(directory).with_context(|| format!("create {}", directory.display()))?;
        let mut command = vmm.command(size, boots.is_some());
        command.env_clear().env(record::MARK, record::mark_of(directory));
        let mut copies = Vec::new();
        if let Some(guest) = boots {
            copies.push((file::KERNEL, File::open(&guest.kernel)?));
            copies.push((file::INITRAMFS, File::open(&guest.initramfs)?));
        }
        let platform = cpu::platform(&*vmm);
        let wants_breakpoint = vmm.needs_breakpoint() && boots.is_none();
        let room = if boots.is_some() { ROOM_TO_BOOT } else { ROOM };
        let (child, workdir, breakpoint) = match jail {
            Some(jail) => jail
                .start(&mut command, &namespace, room, wants_breakpoint, |command| {
                    prepare(WORKDIR.as_ref(), copies, command)
                })
                .context("confine the VMM (see `aenv doctor`)")?,
            None => {
                let workdir = prepare(directory, copies, command.current_dir(directory))?;
                (namespace.enter(|| aenv_host::start(&mut command))?, workdir, None)
            }
        };
        let process = Process::from_child(child)?;
        let group = jail.and_then(|jail| jail.new_cgroup(size));
        let record = Record { vmm: vmm.name().into(), platform, process: process.identity()?, group };
        record.write(directory)?;
        // If the host runs out of memory, it is better to lose one sandbox than the server.
        let _ = fs::write(process.proc_file("oom_score_adj"), "500");
        let pid = process.pid();
        let confining = record.group.map(|group| spawn_blocking(move || group.confine(pid))).into();
        let instance = Instance { process, workdir, breakpoint: breakpoint.into() };
        let vm = Self::new(vmm, directory.into(), instance, namespace, record.platform)?;
        Ok(Self { is_jailed: jail.is_some(), confining, ..vm })
    }

    fn new(
        vmm: Arc<dyn Vmm>,
        directory: PathBuf,
        instance: Instance,
        namespace: Arc<Namespace>,
        platform: Platform,
    ) -> io::Result<Self> {
        let console = Console::open(&instance.path(file::LOG))?;
        let confining = Mutex::default();
        Ok(Self { vmm, directory, instance, is_jailed: true, console, namespace, platform, confining })
    }

    /// Waits until the VMM accepts commands.
    pub async fn wait_until_ready(&self) -> Result<()> {
        self.step("start", self.vmm.wait_until_ready(&self.instance)).await
    }

    /// Whether [`Self::load`] may be given a [`Spec::overlay`].
    pub fn takes_overlay(&self) -> bool {
        !self.vmm.needs_breakpoint() || lock(&self.instance.breakpoint).is_some()
    }

    /// Gives the VMM its drives, its memory and any saved state. The guest does not run until [`Self::start`].
    pub async fn load(&self, spec: &Spec<'_>) -> Result<()> {
        ensure!(spec.overlay.is_none() || self.takes_overlay(), "the VMM cannot take an overlay");
        let files = [
            (spec.image, file::IMAGE, false),
            (spec.disk, file::DISK, true),
            (spec.memory, file::MEMORY, self.vmm.opens_memory_to_write()),
            (spec.changes, file::CHANGES, true),
        ];
        files.iter().try_for_each(|(target, name, _)| symlink(target, self.directory.join(name)))?;
        if self.is_jailed {
            let files = files.map(|(source, name, is_writable)| (source.to_owned(), name, is_writable));
            let namespace = self.instance.process.proc_file("ns/mnt");
            self.step("open", blocking(move || Ok(jail::bind_files(&namespace, &files)?))).await?;
        }
        if let Origin::State { state, .. } = spec.origin {
            // The file is not truncated, because ext4 would then write it to disk as soon as it is closed.
            File::options().write(true).open(self.instance.path(file::STATE_TO_LOAD))?.write_all(state)?;
        }
        self.step("load", self.vmm.load(&self.instance, spec)).await
    }

    pub async fn start(&self, origin: Origin<'_>) -> Result<()> {
        self.step("limit", self.confined()).await?;
        self.step("start", self.vmm.start(&self.instance, origin)).await
    }

    /// Fails if a VM runs in `directory` that `vmm` could not control.
    pub fn check_adoptable(vmm: &dyn Vmm, directory: &Path) -> Result<()> {
        if let Ok(Some(Record { vmm: owner, process, .. })) = Record::read(directory) {
            let has_ended = || Process::find(&process).is_ok_and(|it| it.is_none_or(|it| it.has_exited()));
            ensure!(
                owner == vmm.name() || has_ended(),
                "sandboxes still run under {owner}: serve with --vmm {owner}"
            );
        }
        Ok(())
    }

    /// The VM that an earlier server left running in `directory`, if any.
    pub fn adopt(vmm: Arc<dyn Vmm>, directory: &Path) -> Result<Option<Self>> {
        let Some(Record { platform, process, .. }) = Record::read(directory)? else { return Ok(None) };
        let Some(process) = Process::find(&process)? else { return Ok(None) };
        let workdir = File::open(process.proc_file(&format!("root{WORKDIR}")));
        let namespace = Namespace::open(&process.proc_file("ns/net"));
        let is_exiting = |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH));
        if workdir.as_ref().is_err_and(is_exiting) || namespace.as_ref().is_err_and(is_exiting) {
            return Ok(None);
        }
        let instance = Instance { process, workdir: workdir?, breakpoint: None.into() };
        Ok(Some(Self::new(vmm, directory.into(), instance, namespace?.into(), platform)?))
    }

    /// The directory in `/proc` of the VMM that runs in `directory`, if one does.
    pub fn process_in(directory: &Path) -> Option<PathBuf> {
        Some(record::process_in(directory).ok()??.proc_file(""))
    }

    /// Kills any VMM of `directory`, and does not wait.
    pub fn start_kill_in(directory: &Path) -> io::Result<()> {
        record::process_in(directory).map(|process| process.iter().for_each(Process::start_kill))
    }

    /// Kills any VMM of `directory`, and removes its control group and the directory.
    pub async fn remove(directory: &Path) -> io::Result<()> {
        if let Some(process) = record::process_in(directory)? {
            process.kill().await;
        }
        if let Some(group) = Record::read(directory)?.and_then(|record| record.group) {
            spawn_blocking(move || group.cgroup.remove()).await?;
        }
        if directory.exists() { fs::remove_dir_all(directory) } else { Ok(()) }
    }

    pub fn platform(&self) -> &Platform {
        &self.platform
    }

    pub fn namespace(&self) -> &Arc<Namespace> {
        &self.namespace
    }

    pub async fn pause(&self) -> Result<()> {
        self.step("pause", self.vmm.pause(&self.instance)).await
    }

    /// Does nothing if the VM is already running.
    pub async fn resume(&self) -> Result<()> {
        self.step("resume", self.vmm.resume(&self.instance)).await
    }

    pub async fn set_balloon(&self, size: Size, mib: u32) -> Result<()> {
        self.step("inflate the balloon of", self.vmm.set_balloon(&self.instance, size, mib)).await
    }

    /// The VMM's directory in `/proc`.
    pub fn process(&self) -> PathBuf {
        self.instance.process.proc_file("")
    }

    pub async fn memory(&self) -> io::Result<Mapping> {
        Mapping::find(&self.instance.process, &self.directory.join(file::MEMORY)).await
    }

    /// Where a save has left dirty pages, if one has. The VMM has forgotten them, so they belong to the next capture.
    pub fn dump(&self) -> Option<PathBuf> {
        let path = self.instance.process.proc_file(&format!("root{WORKDIR}/{}", file::DUMP));
        self.instance.path(file::DUMP).symlink_metadata().is_ok().then_some(path)
    }

    /// Saves the state of a paused VM. A caller that allows a [dump](Self::dump) must have taken any earlier one.
    pub async fn save(&self, may_dump: bool) -> Result<Saved> {
        // If the host forces huge pages on tmpfs, a dump cannot tell a written page from its neighbours.
        let has_small_pages =
            self.instance.path(file::STATE_TO_LOAD).metadata().is_ok_and(|file| file.blksize() == 4096);
        let save = async {
            match self.vmm.save(&self.instance, may_dump && has_small_pages).await? {
                DirtyPages::Written => Ok(None),
                DirtyPages::InProcess => self.memory().await.map(Some).context("find the guest's memory"),
            }
        };
        let unwritten = self.step("save", save).await?;
        // A compromised VMM may have made the file a pipe, or huge.
        let path = self.instance.path(file::STATE_SAVED);
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?;
        let mut state = Vec::new();
        let length = file.take(MAX_STATE).read_to_end(&mut state)? as u64;
        fs::remove_file(path)?;
        ensure!(length < MAX_STATE, "the VM's state is over {MAX_STATE} bytes");
        Ok(Saved { state, unwritten })
    }

    /// When this returns, every write has left the host's caches. Firecracker flushes too, but only logs a failure.
    pub async fn flush_disk(&self) -> Result<()> {
        let disk = self.directory.join(file::DISK);
        blocking(|| File::open(disk)?.sync_all()).await.context("flush the disk")
    }

    pub async fn exited(&self) -> Exit {
        Exit::of(self.instance.process.exited().await, &self.console.text())
    }

    /// Unlike [`Self::has_exited`], this is true from the moment the VMM begins to exit, which can take a while.
    pub fn is_exiting(&self) -> bool {
        self.has_exited() || self.process().join("exe").read_link().is_err()
    }

    pub fn has_exited(&self) -> bool {
        self.instance.process.has_exited()
    }

    /// Kills the VMM, and does not wait.
    pub fn start_kill(&self) {
        self.instance.process.start_kill();
    }

    pub async fn kill(&self) {
        self.instance.process.kill().await;
        // Otherwise the task could create the control group after `remove` has run.
        let _ = self.confined().await;
    }

    /// What the VMM and the guest's console last printed.
    pub fn console_tail(&self) -> String {
        let text = self.console.text();
        let end = text[text.ceil_char_boundary(text.len().saturating_sub(1500))..].trim().lines();
        let lines = end.filter(|line| !line.contains("QEMU waiting for connection"));
        lines.map(|line| line.replace(char::is_control, "")).collect::<Vec<_>>().join(" | ")
    }

    async fn confined(&self) -> Result<()> {
        let Some(confining) = lock(&self.confining).take() else { return Ok(()) };
        Ok(confining.await??)
    }

    async fn step<T>(&self, verb: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(STEP_TIMEOUT, work).await;
        outcome.unwrap_or_else(|_| Err(anyhow!("it hangs"))).map_err(|error| {
            anyhow!("{} could not {verb} the VM: {error:#}. {}", self.vmm.name(), self.console_tail())
        })
    }
}

/// Fills `workdir` with the files that the VMM starts with, and opens it.
fn prepare(workdir: &Path, copies: Vec<(&str, File)>, command: &mut Command) -> io::Result<File> {
    let create =
        |name| File::options().read(true).write(true).create_new(true).mode(0o644).open(workdir.join(name));
    for (name, mut source) in copies {
        io::copy(&mut source, &mut create(name)?)?;
    }
    let log = console::create(&workdir.join(file::LOG))?;
    command.stdin(create(file::STATE_TO_LOAD)?).stdout(log.try_clone()?).stderr(log);
    File::open(workdir)
}
