//! The least that a start can cost without a pool: the server's VMM and guest, restored from plain files.
//!
//! The floor has every advantage. Its VMM is not jailed, its files are in the page cache, and its tap already exists.
//! Its guest mounts no root and is not told the time. The clock runs from the VMM's start until a process has run.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_guest_protocol::AGENT_PORT;
use aenv_host::{Mapping, Run, Usage};
use aenv_net::Namespace;
use aenv_types::{Shape, VmId};
use aenv_vmm::{Guest, Origin, Saved, Size, Spec, Vm, Vmm};
use anyhow::{Context, Result};
use futures_util::future::{join_all, try_join_all};
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::rt::TokioIo;
use tempfile::TempDir;
use tokio::time::timeout;

use crate::client::since;
use crate::program;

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

    /// Runs the program again in each, and returns the time that it took.
    pub(crate) async fn run(&self) -> Result<f64> {
        let began = Instant::now();
        try_join_all(self.0.iter().map(run)).await.map(|_| since(began))
    }

    pub(crate) async fn end(self) {
        join_all(self.0.iter().map(Vm::kill)).await;
    }
}

impl Floor {
    /// Adds the program to the initramfs of `guest`, boots it, and saves it in `directory`.
    pub async fn prepare(vmm: Arc<dyn Vmm>, guest: &Guest, directory: TempDir) -> Result<Self> {
        let mut floor = Self { vmm, directory, state: Vec::new() };
        for name in ["image", "disk", "memory", "saved"] {
            File::create(floor.path().join(name))?.set_len(Shape::default().memory_bytes())?;
        }
        let addition = aenv_vmm::initramfs_addition(program::NAME, &program::executable());
        File::options().append(true).open(&guest.initramfs)?.write_all(&addition)?;
        let booted = Running(vec![floor.spawn(Namespace::create()?, Some(guest))?]);
        let vm = &booted.0[0];
        floor.start(vm, Origin::Boot(guest)).await?;
        let connect = || timeout(Duration::from_secs(1), vm.namespace().connect_to_guest(AGENT_PORT));
        let answering = async { while !matches!(connect().await, Ok(Ok(_))) {} };
        timeout(START_TIMEOUT, answering)
            .await
            .with_context(|| format!("it did not boot: {}", vm.console_tail()))?;
        run(vm).await?;
        vm.pause().await?;
        let Saved { state, unwritten } = vm.save(false).await?;
        unwritten.iter().try_for_each(|memory| copy_written(memory, &floor.path().join("saved")))?;
        floor.state = state;
        booted.end().await;
        floor.copy_memory()?;
        // This fills the page cache.
        floor.restore(1).await?.1.end().await;
        Ok(floor)
    }

    /// Restores `count` at once. Returns the milliseconds until all have run the program.
    pub(crate) async fn restore(&self, count: usize) -> Result<(f64, Running)> {
        // QEMU's balloon punches holes in a plain file.
        if self.vmm.opens_memory_to_write() {
            self.copy_memory()?;
        }
        let namespaces = (0..count).map(|_| Namespace::create()).collect::<Result<Vec<_>, _>>()?;

        let began = Instant::now();
        let mut running = Running(Vec::new());
        for namespace in namespaces {
            running.0.push(self.spawn(namespace, None)?);
        }
        let answer = async |vm| {
            self.start(vm, Origin::State { state: &self.state, slept: None }).await?;
            timeout(START_TIMEOUT, run(vm)).await?
        };
        join_all(running.0.iter().map(answer)).await.into_iter().collect::<Result<()>>()?;
        Ok((since(began), running))
    }

    fn copy_memory(&self) -> Result<()> {
        let mut copy = aenv_host::tool("cp");
        copy.args(["--sparse=always", "--remove-destination", "saved", "memory"]);
        aenv_host::run(copy.current_dir(self.path()))?;
        Ok(())
    }

    fn spawn(&self, namespace: Namespace, boots: Option<&Guest>) -> Result<Vm> {
        let directory = self.path().join(VmId::random().as_str());
        Vm::spawn(self.vmm.clone(), None, &directory, Arc::new(namespace), Shape::default().into(), boots)
    }

    async fn start(&self, vm: &Vm, origin: Origin<'_>) -> Result<()> {
        let [image, disk, memory, changes] =
            &["image", "disk", "memory", "saved"].map(|name| self.path().join(name));
        let size = Size::from(Shape::default());
        vm.load(&Spec {
            origin,
            size,
            image,
            disk,
            memory,
            overlay: None,
            changes,
            disk_rate: None,
            saved_disk_rate: None,
        })
        .await?;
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

async fn run(vm: &Vm) -> Result<()> {
    let stream = TokioIo::new(vm.namespace().connect_to_guest(AGENT_PORT).await?);
    let (mut sender, connection) = hyper::client::conn::http1::handshake(stream).await?;
    tokio::spawn(connection);
    let request = Request::post(program::START_PATH).header("host", "sandbox");
    let request =
        program::HEADERS.into_iter().fold(request, |request, (name, value)| request.header(name, value));
    let response = sender.send_request(request.body(Full::new(program::request()))?).await?;
    program::check_reply(&response.collect().await?.to_bytes())
}
