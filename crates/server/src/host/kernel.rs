//! Getting a guest kernel into the form that both VMMs boot.

use std::collections::HashSet;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use aenv_host::{apt, run, tool};
use anyhow::{Context, Result, bail, ensure};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::Assets;
use super::assets::{BOOT_MODULES, MODULES, VMLINUX};

/// Packages that lead to a kernel: Debian's, Debian 12's newer one, and Ubuntu's.
const CANDIDATES: [&str; 4] = [
    "linux-image-cloud-amd64",
    "linux-image-6.12-cloud-amd64",
    "linux-image-virtual",
    "linux-image-virtual-hwe-22.04",
];
/// The first version whose overlayfs has `lowerdir+`.
pub(super) const MIN_GUEST_VERSION: [u32; 2] = [6, 8];
const DRIVERS: [&str; 8] =
    ["virtio_mmio", "virtio_blk", "virtio_net", "virtio_balloon", "erofs", "overlay", "ext4", "veth"];
/// The file beside the boot modules that names the drivers which they are for.
const DRIVER_LIST: &str = "drivers";
const ELF: &[u8] = b"\x7FELF";

pub(super) fn install_packaged(assets: &Assets) -> Result<()> {
    apt::update()?;
    let (image_package, release) = CANDIDATES.into_iter().find_map(concrete_package).context(
        "apt offers no kernel of Linux 6.8 or later: check `apt-get update`, or pass one with --kernel",
    )?;
    eprintln!("Fetching Linux {release}");
    let companions =
        ["linux-binary", "linux-modules", "linux-modules-extra"].map(|name| format!("{name}-{release}"));
    let mut packages = vec![image_package];
    packages.extend(companions.into_iter().filter(|package| apt::field(package, "Version").is_some()));

    let unpacked = tempfile::tempdir_in(assets.root())?;
    apt::unpack(&packages, unpacked.path())?;
    let first_present =
        |paths: &[String]| paths.iter().map(|path| unpacked.path().join(path)).find(|path| path.exists());
    let image =
        first_present(&[format!("boot/vmlinuz-{release}"), format!("usr/lib/modules/{release}/vmlinuz")]);
    let modules = first_present(&[format!("lib/modules/{release}"), format!("usr/lib/modules/{release}")]);
    install(assets, &image.context("the kernel's packages hold no kernel")?, modules.as_deref())
}

/// Returns the package that `meta` depends on and its kernel's release, if that release is new enough.
fn concrete_package(meta: &str) -> Option<(String, String)> {
    let depends = apt::field(meta, "Depends")?;
    let package = depends.split([',', ' ']).find(|word| word.starts_with("linux-image-"))?;
    let release = &package["linux-image-".len()..];
    (aenv_host::kernel_version(release)[..] >= MIN_GUEST_VERSION[..])
        .then(|| (package.into(), release.into()))
}

/// Replaces the assets' kernel only once the new one is whole.
pub(super) fn install(assets: &Assets, image: &Path, modules: Option<&Path>) -> Result<()> {
    let staging = tempfile::tempdir_in(assets.root())?;
    let staged = staging.path().join("kernel");
    fs::create_dir_all(staged.join(BOOT_MODULES))?;
    let kernel = fs::read(image).map_err(Into::into).and_then(|image| vmlinux(&image));
    let kernel = kernel.with_context(|| format!("cannot use {} as a kernel", image.display()))?;
    fs::write(staged.join(VMLINUX), kernel)?;
    if let Some(modules) = modules {
        unpack_drivers(&staged, &copy_modules(modules, &staged)?)?;
    }
    let _ = fs::rename(assets.kernel_directory(), staging.path().join("replaced"));
    Ok(fs::rename(staged, assets.kernel_directory())?)
}

/// Unpacks the boot modules again if they were chosen for another list of drivers, as after an upgrade.
pub(super) fn update_drivers(assets: &Assets) -> Result<()> {
    let root = assets.kernel_directory();
    let is_current = fs::read_to_string(root.join(DRIVER_LIST)).is_ok_and(|list| list == DRIVERS.join(" "));
    let Some(modules) = assets.modules().filter(|_| !is_current) else { return Ok(()) };
    unpack_drivers(&root, modules.file_name().unwrap_or_default())
        .context("cannot update the guest's drivers")
}

/// Copies a tree of modules under `root`, and returns its release.
fn copy_modules(tree: &Path, root: &Path) -> Result<OsString> {
    let tree = tree.canonicalize().with_context(|| format!("cannot read {}", tree.display()))?;
    let release = tree.file_name().unwrap_or_default();
    let parent = root.join(MODULES);
    fs::create_dir_all(&parent)?;
    run(tool("cp").arg("-r").arg(&tree).arg(parent))?;
    run(tool("depmod").arg("--basedir").arg(root).arg(release))?;
    Ok(release.into())
}

/// Replaces the boot modules under `root` with those that [`DRIVERS`] need, in one step, because servers may share them.
fn unpack_drivers(root: &Path, release: &OsStr) -> Result<()> {
    // An empty configuration, because the host's own says nothing about the guest.
    let mut modprobe = tool("modprobe");
    modprobe.args(["--config", "/dev/null", "--show-depends", "--all"]);
    modprobe.arg("--dirname").arg(root).arg("--set-version").arg(release);
    let steps = String::from_utf8(run(modprobe.args(DRIVERS))?)?;

    let unpacked = tempfile::Builder::new().permissions(PermissionsExt::from_mode(0o755)).tempdir_in(root)?;
    let mut seen = HashSet::new();
    let modules = steps.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim);
    for (position, module) in modules.filter(|module| seen.insert(*module)).enumerate() {
        let name = module.rsplit('/').next().and_then(|name| name.split('.').next()).unwrap_or_default();
        fs::write(unpacked.path().join(format!("{position:02}-{name}.ko")), decompress(&fs::read(module)?)?)?;
    }
    renameat_with(CWD, unpacked.path(), CWD, root.join(BOOT_MODULES), RenameFlags::EXCHANGE)?;
    Ok(fs::write(root.join(DRIVER_LIST), DRIVERS.join(" "))?)
}

/// Returns `image` if it is an ELF file, or else unpacks the one inside the bzImage.
fn vmlinux(image: &[u8]) -> Result<Vec<u8>> {
    if image.starts_with(ELF) {
        return Ok(image.to_vec());
    }
    let word = |at: usize| Some(u32::from_le_bytes(*image.get(at..)?.first_chunk()?) as usize);
    let payload = || {
        let start = (usize::from(*image.get(0x1F1)?) + 1) * 512 + word(0x248)?;
        image
            .get(start..start + word(0x24C)?)
            .filter(|payload| payload.len() > 4 && image[0x202..].starts_with(b"HdrS"))
    };
    let Some(payload) = payload() else { bail!("it is neither a bzImage nor a vmlinux") };
    // The kernel's build appends the uncompressed size to the payload, except with gzip, which ends with it anyway.
    let kernel =
        decompress(if payload.starts_with(&[0x1F, 0x8B]) { payload } else { &payload[..payload.len() - 4] })?;
    ensure!(kernel.starts_with(ELF), "it is not compressed with gzip, xz or zstd: pass its vmlinux");
    Ok(kernel)
}

fn decompress(bytes: &[u8]) -> Result<Vec<u8>> {
    if bytes.starts_with(b"\xFD7zXZ") {
        let mut file: File = tempfile::tempfile()?;
        file.write_all(bytes)?;
        file.rewind()?;
        return Ok(run(tool("xz").arg("--decompress").stdin(file))?);
    }
    let mut plain = Vec::new();
    aenv_image::decompress(bytes)?.read_to_end(&mut plain)?;
    Ok(plain)
}
