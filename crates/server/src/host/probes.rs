//! The checks of `aenv doctor` that no other part of the server makes. None of them changes anything.

use std::path::Path;

use aenv_catalog::{Catalog, Location};
use aenv_host::HostMemory;
use aenv_store::Store;
use aenv_types::Id;
use aenv_vmm::{Vmm, cpu_info};
use anyhow::{Context, Result, ensure};
use rustix::fs::Access;
use rustix::process::Resource;

use super::Assets;
use super::firecracker::Search;
use super::kernel::MIN_GUEST_VERSION;

/// The first version in which FUSE can resend the requests that a dead server left unanswered.
const MIN_HOST_VERSION: [u32; 2] = [6, 9];
/// The kernel settings that a thousand sandboxes need.
const LIMITS: [(&str, u64); 3] =
    [("kernel.pid_max", 32_768), ("kernel.threads-max", 32_768), ("user.max_net_namespaces", 1024)];
const MIN_OPEN_FILES: u64 = 65_536;
const FUSE: &str = "/dev/fuse";

fn host_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub(super) fn host_kernel() -> Result<String> {
    let release = host_release();
    ensure!(
        aenv_host::kernel_version(&release)[..] >= MIN_HOST_VERSION[..],
        "on Linux {release}, sandboxes are lost if the storage daemon dies"
    );
    Ok(format!("Linux {release}"))
}

pub(super) fn guest_kernel(assets: &Assets) -> Result<String> {
    let path = assets.kernel()?;
    let Some(release) = release_in(&std::fs::read(&path)?) else { return Ok(path.display().to_string()) };
    ensure!(
        aenv_host::kernel_version(&release)[..] >= MIN_GUEST_VERSION[..],
        "Linux {release} cannot stack images' layers: pass one of 6.8 or later to `aenv setup --kernel`"
    );
    Ok(format!("Linux {release}, in {}", path.display()))
}

/// Finds a kernel's release in the banner that it prints as it boots.
fn release_in(kernel: &[u8]) -> Option<String> {
    const BANNER: &[u8] = b"Linux version ";
    let is_banner = |window: &[u8]| {
        window.split_last().is_some_and(|(last, start)| last.is_ascii_digit() && start == BANNER)
    };
    let rest = &kernel[kernel.windows(BANNER.len() + 1).position(is_banner)? + BANNER.len()..];
    Some(String::from_utf8_lossy(rest.split(|byte| !byte.is_ascii_graphic()).next()?).into())
}

pub(super) fn firecracker(assets: &Assets) -> Result<String> {
    let search = Search::run(assets);
    let passed_over: String = search.rejected.iter().map(|why| format!(", because {why}")).collect();
    Ok(format!("{}{passed_over}", search.require()?.program().display()))
}

pub(super) fn program(name: &str) -> Result<String> {
    Ok(aenv_host::find_program(name).context("not found")?.display().to_string())
}

pub(super) fn fuse() -> Result<String> {
    std::fs::File::options().read(true).write(true).open(FUSE).map(|_| FUSE.into()).context(FUSE)
}

pub(super) fn pvm(guest_boots: bool) -> Result<String> {
    if !Path::new("/sys/module/kvm_pvm").exists() {
        return Ok("this host does not use it".into());
    }
    ensure!(guest_boots, "this host's KVM is PVM, which runs only a guest kernel that is built for it");
    Ok("it boots the guest kernel".into())
}

pub(super) fn limits() -> Result<String> {
    let files = rustix::process::getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let mut low = Vec::from_iter((files < MIN_OPEN_FILES).then(|| {
        format!("only {files} files can be open: set LimitNOFILE or `ulimit -Hn` to {MIN_OPEN_FILES} or more")
    }));
    for (name, min) in LIMITS {
        let text =
            std::fs::read_to_string(Path::new("/proc/sys").join(name.replace('.', "/"))).unwrap_or_default();
        if let Some(own) = text.trim().parse::<u64>().ok().filter(|own| *own < min) {
            low.push(format!("{name} is {own}: run `sysctl {name}={min}`"));
        }
    }
    ensure!(low.is_empty(), "{}", low.join("; "));
    Ok("they leave room for a thousand sandboxes".into())
}

pub(super) fn store(location: &str) -> Result<String> {
    if location.contains("://") {
        let staging = tempfile::tempdir()?;
        tokio::task::block_in_place(|| Store::open(location, staging.path())?.root(&Id::random()))?;
        return Ok(format!("{location} can be read"));
    }
    let path = std::path::absolute(location)?;
    let nearest = path.ancestors().find(|path| path.exists()).unwrap_or(&path);
    ensure!(nearest.is_dir(), "{} is no directory", nearest.display());
    rustix::fs::access(nearest, Access::WRITE_OK)
        .with_context(|| format!("cannot write to {}", nearest.display()))?;
    Ok(format!("{location} has {} GiB free", aenv_store::free_bytes(nearest) >> 30))
}

pub(super) async fn catalog(location: &Location) -> Result<String> {
    Ok(match Catalog::inspect(location).await? {
        0 => "the first start will make it".into(),
        version => format!("version {version}"),
    })
}

/// Describes this host, for reports of measurements.
pub(crate) fn hardware() -> String {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from);
    let memory = HostMemory::read().ok().and_then(|all| Some(all.first()?.total)).unwrap_or(0) >> 30;
    let is_virtual = cpu_info("flags").split(' ').any(|flag| flag == "hypervisor");
    let model = cpu_info("model name");
    let kind = if is_virtual { ", itself a virtual machine" } else { "" };
    format!("{model}, {cpus} CPUs, {memory} GiB, Linux {}{kind}", host_release())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernels_release_is_read_from_its_banner() {
        let release = release_in(b"\x7FELF\0Linux version %s\0Linux version 6.7.0-rc6+ (gcc)\n").unwrap();
        assert_eq!((&release[..], aenv_host::kernel_version(&release)), ("6.7.0-rc6+", vec![6, 7]));
        assert_eq!(release_in(b"Linux version "), None);
    }
}
