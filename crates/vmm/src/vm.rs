//! One running VM.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_host::{Mapping, Process};
use aenv_net::Namespace;
use aenv_types::Platform;
use anyhow::{Context, Result, anyhow, ensure};
use tokio::net::UnixStream;
use tokio::task::{JoinHandle, spawn_blocking};

use crate::console::{self, Console};
use crate::jail::{self, CELL, Jail, Loan};
use crate::record::{self, Record};
use crate::{Exit, Guest, Origin, Size, Spec, Vmm, file};

/// Only a VMM that hangs takes this long. Saving much memory is the slowest step.
const TIMEOUT: Duration = Duration::from_secs(600);
const MAX_STATE: u64 = 16 << 20;

/// Dropping this leaves the VM running, for [`Vm::adopt`].
pub struct Vm {
    vmm: Arc<dyn Vmm>,
    directory: PathBuf,
    /// The VMM's working directory. Without a jail it is `directory`.
    cell: File,
    is_jailed: bool,
    process: Process,
    console: Console,
    namespace: Arc<Namespace>,
    platform: Platform,
    /// Its move to its control group, which only the guest's start need wait for.
    confining: Mutex<Option<JoinHandle<io::Result<()>>>>,
}

pub struct Saved {
    pub state: Vec<u8>,
    /// The guest's memory, if the VMM has left its changes for the caller to copy.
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
        let (mut command, platform) = (vmm.command(size, boots.is_some()), crate::platform(&*vmm));
        command.env_clear().env(record::MARK, record::mark_of(directory));
        let copies = boots
            .iter()
            .flat_map(|guest| [(file::KERNEL, &guest.kernel), (file::INITRAMFS, &guest.initramfs)]);
        let copies = copies.map(|(name, path)| Ok((name, File::open(path)?))).collect::<io::Result<_>>()?;
        let (child, cell) = match jail {
            Some(jail) => jail
                .start(&mut command, &namespace, |command| furnish(CELL.as_ref(), copies, command))
                .context("confine the VMM (see `aenv doctor`)")?,
            None => {
                let cell = furnish(directory, copies, command.current_dir(directory))?;
                (namespace.enter(|| aenv_host::start(&mut command))?, cell)
            }
        };
        let (process, group) = (Process::of(child)?, jail.and_then(|jail| jail.group(size)));
        let record = Record { vmm: vmm.name().into(), platform, birth: process.birth()?, group };
        record.write(directory)?;
        // Should the kernel ever have to kill for memory, one sandbox is less to lose than a server.
        let _ = fs::write(process.proc_file("oom_score_adj"), "500");
        let number = process.number();
        let confining = record.group.map(|group| spawn_blocking(move || group.confine(number))).into();
        let vm = Self::of(vmm, directory, cell, process, namespace, record.platform)?;
        Ok(Self { is_jailed: jail.is_some(), confining, ..vm })
    }

    fn of(
        vmm: Arc<dyn Vmm>,
        directory: &Path,
        cell: File,
        process: Process,
        namespace: Arc<Namespace>,
        platform: Platform,
    ) -> io::Result<Self> {
        let (directory, console) = (directory.into(), Console::attend(&within(&cell, file::LOG))?);
        Ok(Self {
            vmm,
            directory,
            cell,
            is_jailed: true,
            process,
            console,
            namespace,
            platform,
            confining: None.into(),
        })
    }

    pub async fn settle(&self) -> Result<()> {
        self.step("start", self.vmm.settle(self)).await
    }

    /// The guest then waits for [`Self::start`].
    pub async fn load(&self, spec: &Spec<'_>) -> Result<()> {
        let files = [
            (spec.image, file::IMAGE, false),
            (spec.disk, file::DISK, true),
            (spec.memory, file::MEMORY, self.vmm.opens_memory_to_write()),
            (spec.changes, file::CHANGES, true),
        ];
        files.iter().try_for_each(|(target, name, _)| symlink(target, self.directory.join(name)))?;
        if self.is_jailed {
            let files =
                files.map(|(source, name, writes)| (source.to_owned(), Path::new(CELL).join(name), writes));
            let namespace = self.process.proc_file("ns/mnt");
            let lend = move || {
                let loans = files.iter().map(|(source, target, writes)| Loan::of(source, target, *writes));
                jail::lend(&namespace, loans.collect::<io::Result<_>>()?)
            };
            self.step("open", async { Ok(spawn_blocking(lend).await??) }).await?;
        }
        if let Origin::State(state) = spec.origin {
            // Not truncated, which would make ext4 write it out when it is closed.
            File::options().write(true).open(self.path(file::STATE_TO_LOAD))?.write_all(state)?;
        }
        self.step("load", self.vmm.load(self, spec)).await
    }

    pub async fn start(&self, origin: Origin<'_>) -> Result<()> {
        self.step("limit", self.confined()).await?;
        self.step("start", self.vmm.start(self, origin)).await
    }

    /// Fails if a VM runs in `directory` that `vmm` could not control.
    pub fn check_adoptable(vmm: &dyn Vmm, directory: &Path) -> Result<()> {
        if let Ok(Some(Record { vmm: owner, birth, .. })) = Record::read(directory) {
            let has_ended = || Process::born(&birth).is_ok_and(|it| it.is_none_or(|it| it.has_exited()));
            ensure!(
                owner == vmm.name() || has_ended(),
                "sandboxes still run under {owner}: serve with --vmm {owner}"
            );
        }
        Ok(())
    }

    /// The VM that an earlier server left running in `directory`, if any.
    pub fn adopt(vmm: Arc<dyn Vmm>, directory: &Path) -> Result<Option<Self>> {
        let Some(Record { platform, birth, .. }) = Record::read(directory)? else { return Ok(None) };
        let Some(process) = Process::born(&birth)? else { return Ok(None) };
        let held = (
            File::open(jail::cell_of(&process.proc_file(""))),
            Namespace::open(&process.proc_file("ns/net")),
        );
        let (cell, namespace) = match held {
            // It is exiting.
            (Err(error), _) | (_, Err(error))
                if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ESRCH)) =>
            {
                return Ok(None);
            }
            (cell, namespace) => (cell?, Arc::new(namespace?)),
        };
        Ok(Some(Self::of(vmm, directory, cell, process, namespace, platform)?))
    }

    /// The directory in `/proc` of the VMM that runs in `directory`, if one does.
    pub fn process_in(directory: &Path) -> Option<PathBuf> {
        Some(record::process_in(directory).ok()??.proc_file(""))
    }

    /// Kills any VMM of `directory`, and does not wait.
    pub fn doom_in(directory: &Path) -> io::Result<()> {
        record::process_in(directory).map(|process| process.iter().for_each(Process::doom))
    }

    /// Ends any VM in `directory`, and removes that.
    pub async fn remove(directory: &Path) -> io::Result<()> {
        if let Some(process) = record::process_in(directory)? {
            process.kill().await;
        }
        if let Some(group) = Record::read(directory)?.and_then(|record| record.group) {
            spawn_blocking(move || group.remove()).await?;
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

    pub async fn memory(&self) -> io::Result<Mapping> {
        self.process.mapping_of(&self.directory.join(file::MEMORY)).await
    }

    /// For a paused VM.
    pub async fn save(&self) -> Result<Saved> {
        let (unwritten, path) = (self.step("save", self.vmm.save(self)).await?, self.path(file::STATE_SAVED));
        // The VMM may have made it a pipe, or huge.
        let (file, mut state) =
            (File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&path)?, Vec::new());
        let length = file.take(MAX_STATE).read_to_end(&mut state)? as u64;
        fs::remove_file(path)?;
        ensure!(length < MAX_STATE, "the VM's state is over {MAX_STATE} bytes");
        Ok(Saved { state, unwritten })
    }

    /// When this returns, every write has left the host's caches. Firecracker flushes too, but only logs a failure.
    pub async fn flush_disk(&self) -> Result<()> {
        let disk = self.directory.join(file::DISK);
        spawn_blocking(|| File::open(disk)?.sync_all()).await?.context("flush the disk")
    }

    pub async fn exited(&self) -> Exit {
        Exit::of(self.process.exited().await, &self.console.text())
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
        // Or its control group could be made after it has been removed.
        let _ = self.confined().await;
    }

    /// What the VMM and the guest's console last printed.
    pub fn last_words(&self) -> String {
        let text = self.console.text();
        let end = text[text.ceil_char_boundary(text.len().saturating_sub(1500))..].trim().lines();
        let lines = end.filter(|line| !line.contains("QEMU waiting for connection"));
        lines.map(|line| line.replace(char::is_control, "")).collect::<Vec<_>>().join(" | ")
    }

    /// One of the VMM's files.
    pub(crate) fn path(&self, name: &str) -> PathBuf {
        within(&self.cell, name)
    }

    async fn confined(&self) -> Result<()> {
        let Some(confining) = self.confining.lock().expect("no holder panics").take() else { return Ok(()) };
        Ok(confining.await??)
    }

    pub(crate) async fn control(&self) -> Result<UnixStream> {
        Ok(self.process.connect(&self.path(file::CONTROL)).await?)
    }

    async fn step<T>(&self, verb: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = tokio::time::timeout(TIMEOUT, work).await.unwrap_or_else(|_| Err(anyhow!("it hangs")));
        outcome.map_err(|error| {
            anyhow!("{} could not {verb} the VM: {error:#}. {}", self.vmm.name(), self.last_words())
        })
    }
}

/// Puts in `cell` what the VMM starts with, and opens it.
fn furnish(cell: &Path, copies: Vec<(&str, File)>, command: &mut Command) -> io::Result<File> {
    let create =
        |name| File::options().read(true).write(true).create_new(true).mode(0o644).open(cell.join(name));
    for (name, mut source) in copies {
        io::copy(&mut source, &mut create(name)?)?;
    }
    let log = console::create(&cell.join(file::LOG))?;
    command.stdin(create(file::STATE_TO_LOAD)?).stdout(log.try_clone()?).stderr(log);
    File::open(cell)
}

fn within(directory: &File, name: &str) -> PathBuf {
    format!("/proc/self/fd/{}/{name}", directory.as_raw_fd()).into()
}
