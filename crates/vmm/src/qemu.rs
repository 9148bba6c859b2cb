//! QEMU's `microvm` machine, for hosts where Firecracker cannot run.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use aenv_protocol::link::GUEST;
use anyhow::{Context, Result};
use async_trait::async_trait;
use serde_json::json;

use crate::qmp::Qmp;
use crate::{KERNEL_ARGUMENTS, Origin, Spec, Vm, Vmm, file, pagemap};

#[derive(Clone, Copy, PartialEq)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

pub struct Qemu {
    program: PathBuf,
    accelerator: Accelerator,
    state_format: String,
}

impl Qemu {
    pub fn new(program: PathBuf, accelerator: Accelerator) -> Result<Self> {
        let printed = String::from_utf8(aenv_process::run(Command::new(&program).arg("--version"))?)?;
        // "QEMU emulator version 7.2.22 (…)". `microvm` has no versioned machine types, so only patch releases agree.
        let version = printed.split_whitespace().nth(3).and_then(|version| version.rsplit_once('.'));
        let (release, _) = version.context("QEMU's version is unreadable")?;
        Ok(Self { program, accelerator, state_format: format!("qemu {release}") })
    }

    fn bare_machine(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args([
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-display",
            "none",
            "-serial",
            "file:/dev/stdout",
        ]);
        command.args(["-machine", "microvm,acpi=on,rtc=on"]);
        command.args(match self.accelerator {
            Accelerator::Kvm => ["-accel", "kvm", "-cpu", "host"],
            // The translation cache is private memory. Bytewise string instructions and five-level paging emulate slowly.
            Accelerator::Emulation => ["-accel", "tcg,tb-size=64", "-cpu", "max,-erms,-fsrm,-la57"],
        });
        command
    }

    fn kernel_arguments(&self) -> String {
        match self.accelerator {
            Accelerator::Kvm => format!("{KERNEL_ARGUMENTS} reboot=t"),
            // Under emulation the guest's own calibration hangs at random.
            Accelerator::Emulation => {
                format!("{KERNEL_ARGUMENTS} reboot=t tsc=reliable tsc_early_khz={}", tsc_khz())
            }
        }
    }
}

/// The rate of the host's timestamp counter, which an emulated guest reads as its own.
fn tsc_khz() -> u128 {
    let sample = || loop {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has this instruction, and it touches no memory.
        let ticks = unsafe { std::arch::x86_64::_rdtsc() };
        // Being descheduled between the two readings would skew the guest's clock for good.
        if before.elapsed() < Duration::from_micros(20) {
            break (before, ticks);
        }
    };
    let (start, first) = sample();
    std::thread::sleep(Duration::from_millis(100));
    let (end, last) = sample();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

async fn monitor(vm: &Vm) -> Result<Qmp> {
    Qmp::new(vm.control().await?).await
}

#[async_trait]
impl Vmm for Qemu {
    fn name(&self) -> &'static str {
        "qemu"
    }

    fn program(&self) -> &Path {
        &self.program
    }

    fn is_emulated(&self) -> bool {
        self.accelerator == Accelerator::Emulation
    }

    fn state_format(&self) -> &str {
        &self.state_format
    }

    fn probe_command(&self, kernel: &Path, _: &Path) -> Result<Command> {
        let mut command = self.bare_machine();
        command.args(["-m", "256M", "-append", &self.kernel_arguments(), "-kernel"]).arg(kernel);
        Ok(command)
    }

    fn command(&self, spec: &Spec<'_>) -> Command {
        let (size, mac) = (spec.memory_mib, GUEST.mac_text());
        let drive =
            |name: &str| format!("id={name},file={name},if=none,format=raw,file.locking=off,werror=report");
        let mut command = self.bare_machine();
        command
            .args([
                "-machine",
                "memory-backend=ram,suppress-vmdesc=on",
                "-global",
                "migration.send-configuration=off",
            ])
            .args(["-smp", &spec.vcpus.to_string(), "-m", &format!("{size}M")])
            .args([
                "-object",
                &format!("memory-backend-file,id=ram,size={size}M,mem-path={},share=off", file::MEMORY),
            ])
            .args([
                "-drive",
                &(drive(file::IMAGE) + ",readonly=on"),
                "-device",
                "virtio-blk-device,drive=image",
            ])
            .args(["-drive", &drive(file::DISK), "-device", "virtio-blk-device,drive=disk"])
            .args(["-netdev", &format!("tap,id=net,ifname={},script=no,downscript=no", aenv_net::TAP)])
            .args(["-device", &format!("virtio-net-device,netdev=net,mac={mac}")])
            .args(["-device", "virtio-balloon-device,free-page-reporting=on"])
            .args(["-qmp", &format!("unix:{},server=on,wait=off", file::CONTROL)]);
        match spec.origin {
            Origin::Boot(guest) => command
                .arg("-kernel")
                .arg(&guest.kernel)
                .arg("-initrd")
                .arg(&guest.initramfs)
                .args(["-append", &self.kernel_arguments()]),
            Origin::State(_) => command.args(["-incoming", "fd:0"]),
        };
        command
    }

    fn reads_state_from_stdin(&self) -> bool {
        true
    }

    async fn start(&self, vm: &Vm, _: &Spec<'_>) -> Result<()> {
        let mut monitor = monitor(vm).await?;
        while monitor.call("query-status", json!({})).await?["status"] == "inmigrate" {
            tokio::time::sleep(Duration::from_millis(1)).await;
        }
        monitor.call("cont", json!({})).await.map(drop)
    }

    async fn pause(&self, vm: &Vm) -> Result<()> {
        monitor(vm).await?.call("stop", json!({})).await.map(drop)
    }

    async fn resume(&self, vm: &Vm) -> Result<()> {
        monitor(vm).await?.call("cont", json!({})).await.map(drop)
    }

    /// A migration would write all of a private mapping. This command writes everything but memory.
    async fn save(&self, vm: &Vm) -> Result<()> {
        monitor(vm)
            .await?
            .call("xen-save-devices-state", json!({"filename": file::STATE_SAVED, "live": false}))
            .await?;
        let (process, memory, changes) =
            (vm.process.proc_file(""), vm.path(file::MEMORY), vm.path(file::CHANGES));
        tokio::task::spawn_blocking(move || pagemap::copy_written_pages(&process, &memory, &changes)).await?
    }
}
