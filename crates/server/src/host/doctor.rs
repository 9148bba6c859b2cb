//! `aenv doctor`: what the host has, what is missing, and how to mend it.

use std::process::ExitCode;

use aenv_client::print_list;
use anyhow::{Context, Result, anyhow};
use serde::Serialize;

use super::{Assets, QEMU, choose_vmm, probes, slow_starts};
use crate::config::{Config, ExportChoice, ServeFlags, VmmChoice};
use crate::home::Home;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// The server can run without what was checked, but less well.
    Warning,
    Missing,
}

#[derive(Serialize)]
struct Check {
    name: &'static str,
    status: Status,
    detail: String,
}

fn check(name: &'static str, otherwise: Status, found: Result<String>, remedy: &str) -> Check {
    match found {
        Ok(detail) => Check { name, status: Status::Ok, detail },
        Err(error) if remedy.is_empty() => Check { name, status: otherwise, detail: format!("{error:#}") },
        Err(error) => Check { name, status: otherwise, detail: format!("{error:#}; {remedy}") },
    }
}

fn required(name: &'static str, found: Result<String>, remedy: &str) -> Check {
    check(name, Status::Missing, found, remedy)
}

fn optional(name: &'static str, found: Result<String>, remedy: &str) -> Check {
    check(name, Status::Warning, found, remedy)
}

/// Fails if the server could not run.
pub(crate) async fn doctor(home: &Home, as_table: bool) -> Result<ExitCode> {
    use Status::{Missing, Warning};
    let assets = Assets::of(home);
    let root = rustix::process::geteuid().is_root().then(|| "yes".into()).context("no");
    let config = ServeFlags::from_variables().map_err(Into::into).and_then(|flags| Config::load(home, flags));
    let (store, catalog) = match &config {
        Ok(config) => (probes::store(&config.storage.store), probes::catalog(&config.catalog(home)).await),
        Err(_) => (Err(anyhow!("not checked")), Err(anyhow!("not checked"))),
    };
    let (vmm, export) =
        config.as_ref().map(|config| (config.vmm, config.storage.disk_export)).unwrap_or_default();
    // A part that a setting names has no fallback, so its absence is an error and not a warning.
    let needed_if = |is_named| if is_named { Missing } else { Warning };
    let for_firecracker = needed_if(vmm == VmmChoice::Firecracker);
    let config = config.map(|config| format!("listens on {}", config.listen));
    let namespace = aenv_net::check_support().map(|()| "namespaces, taps, veth and nftables work".into());
    let namespace = namespace.context("cannot build a guest's network");
    let forwarding = aenv_net::check_forwarding()
        .map(|()| "a connection passes from a guest's place to a peer".into())
        .map_err(Into::into);
    let ublk =
        aenv_storaged::check_ublk().map(|()| "`--disk-export ublk` can be used".into()).map_err(Into::into);

    // Naming Firecracker would skip the boot that proves KVM.
    let chosen = choose_vmm(&assets, if vmm == VmmChoice::Qemu { vmm } else { VmmChoice::Auto }).await;
    let kvm = match &chosen {
        Ok(chosen) if chosen.vmm.is_emulated() => {
            Err(anyhow!(chosen.fallback_reason.clone().unwrap_or_default()))
        }
        Ok(_) => Ok("boots the guest kernel".into()),
        Err(_) => Err(anyhow!("not proven")),
    };
    let checks = [
        required("root", root, "run the server with sudo"),
        required("config", config, ""),
        required("store", store, "check the setting `store`, and for S3 the AWS_* variables"),
        required("catalog", catalog, "check the setting `catalog`; `aenv store reindex` refills a new one"),
        optional("host kernel", probes::host_kernel(), "install Linux 6.9 or later"),
        optional("limits", probes::limits(), ""),
        optional("starts", slow_starts::check(|path| std::fs::read_to_string(path).unwrap_or_default()), ""),
        required(
            "network",
            namespace,
            "run `aenv setup` as root; a container needs SYS_ADMIN, NET_ADMIN, SYS_PTRACE, /dev/net/tun and a writable /proc/sys",
        ),
        optional("forwarding", forwarding, ""),
        required("fuse", probes::fuse(), "run `modprobe fuse`, or pass the device to the container"),
        required("mkfs.ext4", probes::program("mkfs.ext4"), "run `aenv setup`, or install e2fsprogs"),
        required("kernel", probes::guest_kernel(&assets), ""),
        required("vmm", chosen.map(|chosen| chosen.vmm.state_format().into()), ""),
        optional("pvm", probes::pvm(kvm.is_ok()), "see docs/pvm.md"),
        check(
            "kvm",
            for_firecracker,
            kvm,
            "guests are emulated until the host is bare metal or has nested virtualization",
        ),
        optional(
            "cgroups",
            aenv_vmm::check_cgroups(),
            "VMMs have no limits on CPU, memory and processes until /sys/fs/cgroup is writable",
        ),
        check("firecracker", for_firecracker, probes::firecracker(&assets), ""),
        optional("qemu", probes::program(QEMU), "install qemu-system-x86 if KVM or Firecracker is missing"),
        check(
            "ublk",
            needed_if(export == ExportChoice::Ublk),
            ublk,
            "only `--disk-export ublk` needs it, and the server then tries `modprobe ublk_drv`",
        ),
    ];
    let columns = [("CHECK", "name"), ("STATUS", "status"), ("DETAIL", "detail")];
    print_list(&serde_json::to_value(&checks)?, as_table, &columns)?;
    Ok(if checks.iter().any(|check| check.status == Missing) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
