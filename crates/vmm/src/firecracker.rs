//! Firecracker, through its HTTP API.

use std::path::{Path, PathBuf};
use std::process::Command;

use aenv_guest_protocol::link::GUEST;
use aenv_sync::lock;
use aenv_types::DiskRate;
use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use bytes::Bytes;
use http_body_util::{BodyExt, Full, Limited};
use hyper::{Method, Request};
use hyper_util::rt::TokioIo;
use serde_json::{Value, json};

use crate::backend::{DirtyPages, Instance, Vmm};
use crate::file;
use crate::spec::{KERNEL_ARGUMENTS, Origin, Size, Spec};

/// The oldest release that is accepted. Two earlier ones, 1.14.0 and 1.14.1, corrupt diff snapshots over 3 GiB.
const MIN_VERSION: (u32, u32) = (1, 16);
const CLOCK_SOURCE: &str = "/sys/devices/system/clocksource/clocksource0/current_clocksource";

pub struct Firecracker {
    program: PathBuf,
    state_format: String,
}

impl Firecracker {
    /// Fails if `program` is too old.
    pub fn new(program: PathBuf) -> Result<Self> {
        let ask = |flag| {
            let printed = aenv_host::run(Command::new(&program).arg(flag))?;
            anyhow::Ok(String::from_utf8_lossy(&printed).lines().next().unwrap_or_default().to_owned())
        };
        let release = ask("--version")?;
        let path = program.display();
        let version =
            version_in(&release).with_context(|| format!("{path} gives its version as {release:?}"))?;
        let (major, minor) = MIN_VERSION;
        ensure!(version >= MIN_VERSION, "{path} is {release}, and aenv needs {major}.{minor} or later");
        let state_format = format!("firecracker (snapshot format {})", ask("--snapshot-version")?);
        Ok(Self { program, state_format })
    }
}

/// The first two numbers of a line like "Firecracker v1.16.1".
fn version_in(release: &str) -> Option<(u32, u32)> {
    let mut numbers =
        release.strip_prefix("Firecracker v")?.split(['.', '-']).map(|number| number.parse().ok());
    numbers.next()?.zip(numbers.next()?)
}

/// Firecracker exits when the guest resets through the keyboard controller. Guests need that device for nothing else.
/// Of the guest's clocks, only KVM's own can be moved on after a sleep.
fn kernel_arguments() -> String {
    format!("{KERNEL_ARGUMENTS} reboot=k i8042.nokbd i8042.noaux clocksource=kvm-clock")
}

#[async_trait]
impl Vmm for Firecracker {
    fn name(&self) -> &'static str {
        "firecracker"
    }

    fn program(&self) -> &Path {
        &self.program
    }

    fn resources(&self) -> Vec<PathBuf> {
        Vec::new()
    }

    fn opens_memory_to_write(&self) -> bool {
        false
    }

    fn needs_breakpoint(&self) -> bool {
        true
    }

    fn is_emulated(&self) -> bool {
        false
    }

    /// KVM notes the real time in a saved clock from Linux 5.16 on, and only if the host's clock is the TSC.
    fn can_advance_clock(&self) -> bool {
        let read = |path| std::fs::read_to_string(path).unwrap_or_default();
        aenv_host::kernel_version(&read("/proc/sys/kernel/osrelease"))[..] >= [5, 16][..]
            && read(CLOCK_SOURCE).contains("tsc")
    }

    fn state_format(&self) -> &str {
        &self.state_format
    }

    fn probe_command(&self, kernel: &Path, directory: &Path) -> Result<Command> {
        let config = json!({
            "boot-source": {"kernel_image_path": kernel, "boot_args": kernel_arguments()},
            "machine-config": {"vcpu_count": 1, "mem_size_mib": 256},
            "drives": [],
        });
        let path = directory.join("config.json");
        std::fs::write(&path, config.to_string())?;
        let mut command = Command::new(&self.program);
        command.args(["--no-api", "--config-file"]).arg(path);
        Ok(command)
    }

    fn command(&self, _: Size, _: bool) -> Command {
        let mut command = Command::new(&self.program);
        command.args(["--api-sock", file::CONTROL, "--level", "Warning"]);
        command
    }

    async fn wait_until_ready(&self, vm: &Instance) -> Result<()> {
        Ok(vm.connect().await.map(drop)?)
    }

    async fn load(&self, vm: &Instance, spec: &Spec<'_>) -> Result<()> {
        if let Origin::Boot(_) = spec.origin {
            return configure(vm, spec).await;
        }
        let load = json!({
            "snapshot_path": file::STATE_TO_LOAD,
            "mem_backend": {"backend_type": "File", "backend_path": file::MEMORY},
            "track_dirty_pages": true,
            "clock_realtime": matches!(spec.origin, Origin::State { slept: Some(_), .. }),
        });
        let loading = call(vm, Method::PUT, "/snapshot/load", load);
        let breakpoint = lock(&vm.breakpoint).take();
        match breakpoint {
            Some(breakpoint) => tokio::select! {
                loaded = loading => loaded?,
                error = breakpoint.run(vm.write_overlay(spec)) => return Err(error).context("write the overlay"),
            },
            None => loading.await?,
        }
        let Some(rate) = spec.disk_rate.filter(|_| spec.disk_rate != spec.saved_disk_rate) else {
            return Ok(());
        };
        for name in [file::IMAGE, file::DISK] {
            let drive = json!({"drive_id": name, "rate_limiter": rate_limiter(rate)});
            call(vm, Method::PATCH, &format!("/drives/{name}"), drive).await?;
        }
        Ok(())
    }

    async fn start(&self, vm: &Instance, origin: Origin<'_>) -> Result<()> {
        match origin {
            Origin::Boot(_) => {
                call(vm, Method::PUT, "/actions", json!({"action_type": "InstanceStart"})).await
            }
            Origin::State { .. } => self.resume(vm).await,
        }
    }

    async fn set_balloon(&self, vm: &Instance, _: Size, mib: u32) -> Result<()> {
        call(vm, Method::PATCH, "/balloon", json!({"amount_mib": mib})).await
    }

    async fn pause(&self, vm: &Instance) -> Result<()> {
        call(vm, Method::PATCH, "/vm", json!({"state": "Paused"})).await
    }

    async fn resume(&self, vm: &Instance) -> Result<()> {
        call(vm, Method::PATCH, "/vm", json!({"state": "Resumed"})).await
    }

    async fn save(&self, vm: &Instance, may_dump: bool) -> Result<DirtyPages> {
        let save_to = |pages| {
            let diff =
                json!({"snapshot_type": "Diff", "snapshot_path": file::STATE_SAVED, "mem_file_path": pages});
            call(vm, Method::PUT, "/snapshot/create", diff)
        };
        if may_dump {
            match save_to(file::DUMP).await {
                // Firecracker keeps all pages marked as dirty when it cannot write one of them.
                Err(error) if error.to_string().contains("(os error 28)") => {
                    std::fs::remove_file(vm.path(file::DUMP))?
                }
                saved => return saved.map(|()| DirtyPages::Written),
            }
        }
        save_to(file::CHANGES).await.map(|()| DirtyPages::Written)
    }
}

fn rate_limiter(DiskRate { bytes, requests }: DiskRate) -> Value {
    let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
    json!({"bandwidth": each_second(bytes), "ops": each_second(requests.into())})
}

async fn configure(vm: &Instance, Spec { size, disk_rate, .. }: &Spec<'_>) -> Result<()> {
    let drive = |name: &str| {
        let read_only = name == file::IMAGE;
        let cache = if read_only { "Unsafe" } else { "Writeback" };
        json!({"drive_id": name, "path_on_host": name, "is_root_device": false, "is_read_only": read_only,
            "cache_type": cache, "rate_limiter": disk_rate.map(rate_limiter)})
    };
    // Without dirty tracking, a diff snapshot holds every resident page, and misses those that were swapped out.
    let machine =
        json!({"vcpu_count": size.vcpus, "mem_size_mib": size.memory_mib, "track_dirty_pages": true});
    let boot = json!({"kernel_image_path": file::KERNEL, "initrd_path": file::INITRAMFS, "boot_args": kernel_arguments()});
    let network = json!({"iface_id": "eth0", "host_dev_name": aenv_net::TAP, "guest_mac": GUEST.mac_text()});
    let settings = [
        ("/machine-config", machine),
        ("/boot-source", boot),
        ("/drives/image", drive(file::IMAGE)),
        ("/drives/disk", drive(file::DISK)),
        ("/network-interfaces/eth0", network),
        // Free page hinting stays off, because it has a documented race.
        ("/balloon", json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true})),
    ];
    for (path, body) in settings {
        call(vm, Method::PUT, path, body).await?;
    }
    Ok(())
}

async fn call(vm: &Instance, method: Method, path: &str, body: Value) -> Result<()> {
    let (mut sender, connection) =
        hyper::client::conn::http1::handshake(TokioIo::new(vm.connect().await?)).await?;
    tokio::spawn(connection);
    let request =
        Request::builder().method(method).uri(path).body(Full::new(Bytes::from(body.to_string())))?;
    let response = sender.send_request(request).await?;
    let status = response.status();
    let reply =
        Limited::new(response.into_body(), 64 << 10).collect().await.map_err(anyhow::Error::from_boxed)?;
    ensure!(status.is_success(), "{path}: {}", String::from_utf8_lossy(&reply.to_bytes()));
    Ok(())
}
