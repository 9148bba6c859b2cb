//! The least that a start can cost without a pool: the server's VMM and guest, restored from plain files.
//!
//! The floor has every advantage. Its VMM is not jailed, its files are in the page cache, and its tap already exists.
//! Its guest mounts no root and is not told the time. The clock runs from the VMM's start to the agent's first answer.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_guest_protocol::AGENT_PORT;
use aenv_host::{Mapping, Run, Usage};
use aenv_net::Namespace;
use aenv_types::{Shape, VmId};
use aenv_vmm::{Guest, Origin, Saved, Size, Spec, Vm, Vmm};
use anyhow::{Context, Result, ensure};
use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use crate::client::since;

const START_TIMEOUT: Duration = Duration::from_secs(120);

pub struct Floor {
    vmm: Arc<dyn Vmm>,
    directory: TempDir,
    state: Vec<u8>,
}

/// Running VMs, which are killed when this is dropped.
pub(crate) struct Running(Vec<Vm>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.iter().for_each(Vm::start_kill);
    }
}

impl Running {
    /// The average private memory of one VM.
    pub(crate) fn private_bytes(&self) -> u64 {
        let total: u64 =
            self.0.iter().flat_map(|vm| Usage::of(&vm.process())).map(|it| it.private_bytes).sum();
        total / self.0.len() as u64
    }

    pub(crate) async fn end(self) {
        join_all(self.0.iter().map(Vm::kill)).await;
    }
}

impl Floor {
    /// Boots `guest`, and saves it in `directory`.
    pub async fn prepare(vmm: Arc<dyn Vmm>, guest: &Guest, directory: TempDir) -> Result<Self> {
        let mut floor = Self { vmm, directory, state: Vec::new() };
        for name in ["image", "disk", "memory", "saved"] {
            File::create(floor.path().join(name))?.set_len(Shape::default().memory_bytes())?;
        }
        let booted = Running(vec![floor.spawn(Namespace::create()?, Some(guest))?]);
        let vm = &booted.0[0];
        floor.start(vm, Origin::Boot(guest)).await?;
        let answering =
            async { while !matches!(timeout(Duration::from_secs(1), check_health(vm)).await, Ok(Ok(()))) {} };
        timeout(START_TIMEOUT, answering)
            .await
            .with_context(|| format!("it did not boot: {}", vm.console_tail()))?;
        vm.pause().await?;
        let Saved { state, unwritten } = vm.save().await?;
        unwritten.iter().try_for_each(|memory| copy_written(memory, &floor.path().join("saved")))?;
        floor.state = state;
        booted.end().await;
        Ok(floor)
    }

    /// Restores `count` at once. Returns the milliseconds until all have answered.
    pub(crate) async fn restore(&self, count: usize) -> Result<(f64, Running)> {
        // The memory file is copied each time, because QEMU's balloon punches holes in a plain file.
        let mut copy = aenv_host::tool("cp");
        copy.args(["--sparse=always", "--remove-destination", "saved", "memory"]);
        aenv_host::run(copy.current_dir(self.path()))?;
        let namespaces = (0..count).map(|_| Namespace::create()).collect::<Result<Vec<_>, _>>()?;

        let began = Instant::now();
        let mut running = Running(Vec::new());
        for namespace in namespaces {
            running.0.push(self.spawn(namespace, None)?);
        }
        let answer = async |vm| {
            self.start(vm, Origin::State { state: &self.state, slept: None }).await?;
            timeout(START_TIMEOUT, check_health(vm)).await?
        };
        join_all(running.0.iter().map(answer)).await.into_iter().collect::<Result<()>>()?;
        Ok((since(began), running))
    }

    fn spawn(&self, namespace: Namespace, boots: Option<&Guest>) -> Result<Vm> {
        let directory = self.path().join(VmId::random().as_str());
        Vm::spawn(self.vmm.clone(), None, &directory, Arc::new(namespace), Shape::default().into(), boots)
    }

    async fn start(&self, vm: &Vm, origin: Origin<'_>) -> Result<()> {
        let [image, disk, memory, changes] =
            &["image", "disk", "memory", "saved"].map(|name| self.path().join(name));
        let size = Size::from(Shape::default());
        vm.load(&Spec { origin, size, image, disk, memory, changes, disk_rate: None }).await?;
        vm.start(origin).await
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }
}

fn copy_written(memory: &Mapping, target: &Path) -> io::Result<()> {
    let target = File::options().write(true).open(target)?;
    let mut buffer = vec![0; Run::LONGEST];
    let mut runs = memory.written()?.into_iter();
    runs.try_for_each(|run| target.write_all_at(memory.read(run, &mut buffer)?, run.offset))
}

async fn check_health(vm: &Vm) -> Result<()> {
    let mut stream = vm.namespace().connect_to_guest(AGENT_PORT).await?;
    let mut status = [0; 12];
    stream.write_all(b"GET /health HTTP/1.1\r\nhost: sandbox\r\n\r\n").await?;
    stream.read_exact(&mut status).await?;
    ensure!(&status == b"HTTP/1.1 204", "the agent answered {}", status.escape_ascii());
    Ok(())
}
