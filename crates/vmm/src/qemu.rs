//! QEMU's `microvm` machine, for hosts where Firecracker cannot run.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use aenv_guest_protocol::link::GUEST;
use aenv_types::DiskRate;
use anyhow::{Context, Result};
use async_trait::async_trait;
use serde_json::json;

use crate::backend::{DirtyPages, Instance, Vmm};
use crate::file;
use crate::qmp::Qmp;
use crate::spec::{KERNEL_ARGUMENTS, Origin, Size, Spec};

#[derive(Clone, Copy, PartialEq)]
pub enum Accelerator {
    Kvm,
    Emulation,
}

pub struct Qemu {
    program: PathBuf,
    accelerator: Accelerator,
    state_format: String,
    tsc_khz: OnceLock<u128>,
}

impl Qemu {
    pub fn new(program: PathBuf, accelerator: Accelerator) -> Result<Self> {
        let printed = String::from_utf8(aenv_host::run(Command::new(&program).arg("--version"))?)?;
        // "QEMU emulator version 7.2.22 (…)". `microvm` has no versioned machine types, so only patch releases agree.
        let version = printed.split_whitespace().nth(3).and_then(|version| version.rsplit_once('.'));
        let (release, _) = version.context("QEMU's version is unreadable")?;
        Ok(Self { program, accelerator, state_format: format!("qemu {release}"), tsc_khz: OnceLock::new() })
    }

    fn tsc_khz(&self) -> u128 {
        *self.tsc_khz.get_or_init(measure_tsc_khz)
    }

    fn bare_machine(&self) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["-nodefaults", "-no-user-config", "-no-reboot", "-display", "none"]);
        command.args(["-machine", "microvm,acpi=on,rtc=on"]);
        command.args(match self.accelerator {
            Accelerator::Kvm => ["-accel", "kvm", "-cpu", "host"],
            // All vCPUs share one thread. With a thread each, one may go on running its translation of code that
            // another has just rewritten, and a kernel that patches itself then panics. The translation cache is
            // small because it is private memory. Bytewise string instructions and five-level paging emulate slowly.
            Accelerator::Emulation => {
                ["-accel", "tcg,thread=single,tb-size=64", "-cpu", "max,-erms,-fsrm,-la57"]
            }
        });
        command
    }

    fn kernel_arguments(&self) -> String {
        match self.accelerator {
            Accelerator::Kvm => format!("{KERNEL_ARGUMENTS} reboot=t"),
            // Under emulation the guest's own calibration hangs at random. And before QEMU 8, `cmpxchg16b` can leave
            // garbage in the flags, on which the kernel panics if an interrupt follows.
            Accelerator::Emulation => {
                let khz = self.tsc_khz();
                format!("{KERNEL_ARGUMENTS} reboot=t clearcpuid=cx16 tsc=reliable tsc_early_khz={khz}")
            }
        }
    }
}

/// The rate of the host's timestamp counter, which an emulated guest reads as its own.
fn measure_tsc_khz() -> u128 {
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

/// Returns where a saved state has the emulated timestamp counter, and its value after `time` has passed.
fn advanced_tsc(state: &[u8], time: Duration, khz: u128) -> Option<(u64, [u8; 8])> {
    /// The name, the instance and the version of the section that starts with the counter.
    const SECTION: &[u8] = b"\x05timer\0\0\0\0\0\0\0\x02";
    let at = state.windows(SECTION.len()).position(|bytes| bytes == SECTION)? + SECTION.len();
    let ticks = u64::from_be_bytes(*state[at..].first_chunk()?);
    Some((at as u64, ticks.wrapping_add((time.as_millis() * khz).try_into().ok()?).to_be_bytes()))
}

#[async_trait]
impl Vmm for Qemu {
    fn name(&self) -> &'static str {
        "qemu"
    }

    fn program(&self) -> &Path {
        &self.program
    }

    /// QEMU's firmware, and its emulator if the distribution builds that as a module.
    fn resources(&self) -> Vec<PathBuf> {
        let firmware = aenv_host::run(Command::new(&self.program).args(["-L", "help"])).unwrap_or_default();
        let prefix = self.program.ancestors().nth(2).unwrap_or(Path::new("/usr"));
        let modules = ["lib/x86_64-linux-gnu", "lib64", "lib"]
            .map(|own| prefix.join(own).join("qemu/accel-tcg-x86_64.so"));
        String::from_utf8_lossy(&firmware).lines().map(PathBuf::from).chain(modules).collect()
    }

    fn opens_memory_to_write(&self) -> bool {
        true
    }

    fn needs_breakpoint(&self) -> bool {
        false
    }

    fn is_emulated(&self) -> bool {
        self.accelerator == Accelerator::Emulation
    }

    fn can_advance_clock(&self) -> bool {
        self.is_emulated()
    }

    fn state_format(&self) -> &str {
        &self.state_format
    }

    fn probe_command(&self, kernel: &Path, _: &Path) -> Result<Command> {
        let mut command = self.bare_machine();
        command.args(["-serial", "file:/dev/stdout", "-m", "256M"]);
        command.args(["-append", &self.kernel_arguments(), "-kernel"]).arg(kernel);
        Ok(command)
    }

    fn command(&self, size: Size, boots: bool) -> Command {
        let drive = |name: &str| format!("virtio-blk-device,id={name}-drive,drive={name},werror=report");
        let mut command = self.bare_machine();
        command
            // Without `wait=on`, two of QEMU's threads may both try to accept an early client, and one then hangs.
            .args(["-preconfig", "-S", "-qmp", &format!("unix:{},server=on,wait=on", file::CONTROL)])
            .args(["-machine", "suppress-vmdesc=on", "-global", "migration.send-configuration=off"])
            // No other device shares the link, so there is no need to announce that the guest has moved.
            .args(["-global", "migration.announce-rounds=0"])
            .args(["-serial", &format!("file:{}", file::LOG)])
            .args(["-smp", &size.vcpus.to_string(), "-m", &format!("{}M", size.memory_mib)])
            .args(["-device", &drive(file::IMAGE), "-device", &drive(file::DISK)])
            .args(["-netdev", &format!("tap,id=net,ifname={},script=no,downscript=no", aenv_net::TAP)])
            .args(["-device", &format!("virtio-net-device,netdev=net,mac={}", GUEST.mac_text())])
            .args(["-device", "virtio-balloon-device,free-page-reporting=on,deflate-on-oom=on"]);
        match boots {
            true => command
                .args(["-kernel", file::KERNEL, "-initrd", file::INITRAMFS])
                .args(["-append", &self.kernel_arguments()]),
            false => command.args(["-incoming", "defer"]),
        };
        command
    }

    async fn wait_until_ready(&self, vm: &Instance) -> Result<()> {
        Qmp::connect(vm).await.map(drop)
    }

    async fn load(&self, vm: &Instance, spec: &Spec<'_>) -> Result<()> {
        let mut monitor = Qmp::connect(vm).await?;
        let size = u64::from(spec.size.memory_mib) << 20;
        let memory =
            json!({"qom-type": "memory-backend-file", "id": "ram", "size": size, "mem-path": file::MEMORY});
        monitor.call("object-add", memory).await?;
        vm.write_overlay(spec).await.context("write the overlay")?;
        let backend = json!({"path": "/machine", "property": "memory-backend", "value": "ram"});
        monitor.call("qom-set", backend).await?;
        for (name, read_only) in [(file::IMAGE, true), (file::DISK, false)] {
            let is_file = tokio::fs::metadata(vm.path(name)).await?.is_file();
            let driver = if is_file { "file" } else { "host_device" };
            let mut drive =
                json!({"driver": driver, "filename": name, "locking": "off", "read-only": read_only});
            if !read_only {
                // QEMU would punch a hole where a guest asks for zeros, and in the jail that only seems to work. This
                // error makes it write them. Taking the feature off the device would not do, because snapshots hold it.
                let refusal =
                    json!({"event": "pwritev_zero", "iotype": "write-zeroes", "errno": libc::ENOTSUP});
                drive = json!({"driver": "blkdebug", "image": drive, "inject-error": [refusal]});
            }
            drive["node-name"] = name.into();
            monitor.call("blockdev-add", drive).await?;
        }
        monitor.call("x-exit-preconfig", json!({})).await?;
        if let Some(DiskRate { bytes, requests }) = spec.disk_rate {
            for name in [file::IMAGE, file::DISK] {
                let limits = json!({"id": format!("{name}-drive"), "bps": bytes, "iops": requests,
                    "bps_rd": 0, "bps_wr": 0, "iops_rd": 0, "iops_wr": 0});
                monitor.call("block_set_io_throttle", limits).await?;
            }
        }
        if let Origin::State { state, slept } = spec.origin {
            if let Some(slept) = slept {
                let (at, ticks) = advanced_tsc(state, slept, self.tsc_khz()).context("move the clock on")?;
                File::options().write(true).open(vm.path(file::STATE_TO_LOAD))?.write_all_at(&ticks, at)?;
            }
            monitor.call("migrate-incoming", json!({"uri": "fd:0"})).await?;
            // QEMU loads the state in the monitor's thread, so each query waits for it and this loop does not spin.
            while monitor.call("query-status", json!({})).await?["status"] == "inmigrate" {}
        }
        Ok(())
    }

    async fn start(&self, vm: &Instance, _: Origin<'_>) -> Result<()> {
        self.resume(vm).await
    }

    async fn set_balloon(&self, vm: &Instance, size: Size, mib: u32) -> Result<()> {
        let left = u64::from(size.memory_mib - mib) << 20;
        Qmp::connect(vm).await?.call("balloon", json!({"value": left})).await.map(drop)
    }

    async fn pause(&self, vm: &Instance) -> Result<()> {
        Qmp::connect(vm).await?.call("stop", json!({})).await.map(drop)
    }

    async fn resume(&self, vm: &Instance) -> Result<()> {
        Qmp::connect(vm).await?.call("cont", json!({})).await.map(drop)
    }

    /// A migration would write all of a private mapping. This command writes everything but memory.
    async fn save(&self, vm: &Instance, _: bool) -> Result<DirtyPages> {
        let target = json!({"filename": file::STATE_SAVED, "live": false});
        Qmp::connect(vm).await?.call("xen-save-devices-state", target).await.map(|_| DirtyPages::InProcess)
    }
}
