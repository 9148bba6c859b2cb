//! A VMM's root filesystem: its program and a few devices, read-only, and a tmpfs for its own VM's files.

use std::ffi::CString;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MountFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};
use rustix::thread::{LinkNameSpaceType, UnshareFlags};

use super::thread::{in_own_thread, unshare};

pub(crate) const WORKDIR: &str = "/vm";

/// The program, and its libraries unless it is static.
pub(super) fn program_files(program: &Path) -> Vec<PathBuf> {
    let listed = aenv_host::run(aenv_host::tool("ldd").arg(program).env_remove("LD_PRELOAD"));
    let listed = String::from_utf8_lossy(&listed.unwrap_or_default()).into_owned();
    let library = |line: &str| Some(line.get(line.find('/')?..line.rfind(" (")?)?.into());
    listed.lines().filter_map(library).chain([program.into(), "/etc/ld.so.cache".into()]).collect()
}

/// Moves this thread to a new mount namespace that has those of `files` that exist, and returns it.
pub(super) fn build(files: &[PathBuf], has_kvm: bool, mountpoint: &Path) -> io::Result<File> {
    unshare(UnshareFlags::NEWNS)?;
    mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let namespace = File::open("/proc/thread-self/ns/mnt")?;
    let present = files.iter().filter(|file| file.exists());
    let binds: Vec<_> = present.map(|file| Bind::new(file, file, false)).collect::<io::Result<_>>()?;
    let devices =
        ["/dev/null", "/dev/urandom", "/dev/net/tun"].into_iter().chain(has_kvm.then_some("/dev/kvm"));
    let devices: Vec<_> =
        devices.map(|path| Bind::new(path.as_ref(), path.as_ref(), true)).collect::<io::Result<_>>()?;

    mount::mount("root", mountpoint, "tmpfs", MountFlags::NOSUID, c"mode=755")?;
    std::env::set_current_dir(mountpoint)?;
    rustix::process::pivot_root(".", ".")?;
    // Detach the host's tree, so that this namespace keeps none of the host's mounts busy.
    mount::unmount(".", UnmountFlags::DETACH)?;
    binds.into_iter().chain(devices).try_for_each(Bind::attach)?;
    fs::create_dir(WORKDIR)?;
    mount::mount_remount("/", MountFlags::RDONLY | MountFlags::NOSUID, c"")?;
    Ok(namespace)
}

/// Moves this thread to a copy of the mount namespace `root`, and into an empty [`WORKDIR`] of `room` bytes there.
pub(super) fn enter_copy(root: &File, room: u64) -> io::Result<()> {
    enter(root)?;
    unshare(UnshareFlags::NEWNS)?;
    // The server opens files here too. The sticky bit and NOSYMFOLLOW stop the VMM from replacing or redirecting them.
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC | MountFlags::NOSYMFOLLOW;
    let options = CString::new(format!("mode=1777,size={room},nr_inodes=32,huge=never"))?;
    mount::mount("cell", WORKDIR, "tmpfs", flags, &*options)?;
    std::env::set_current_dir(WORKDIR)
}

/// Puts files in the [`WORKDIR`] of the mount namespace at `namespace`. Each is a source, a name, and whether the VMM
/// may write to it.
pub(crate) fn bind_files(namespace: &Path, files: &[(PathBuf, &str, bool)]) -> io::Result<()> {
    let open = |(source, name, is_writable): &(PathBuf, &str, bool)| {
        Bind::new(source, &Path::new(WORKDIR).join(name), *is_writable)
    };
    let binds = files.iter().map(open).collect::<io::Result<Vec<_>>>()?;
    let namespace = File::open(namespace)?;
    in_own_thread(|| enter(&namespace).and_then(|()| binds.into_iter().try_for_each(Bind::attach)))
}

fn enter(namespace: &File) -> io::Result<()> {
    Ok(rustix::thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount))?)
}

/// One of the host's files, opened so that it can be attached in another mount namespace.
struct Bind {
    source: Source,
    target: PathBuf,
    is_writable: bool,
}

enum Source {
    Mount {
        tree: OwnedFd,
        is_directory: bool,
    },
    /// A device gets a new node, because only root may open the host's.
    Device(FileType, u64),
}

impl Bind {
    fn new(source: &Path, target: &Path, is_writable: bool) -> io::Result<Self> {
        let named = |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", source.display()));
        let file = source.metadata().map_err(named)?;
        let source = match file.file_type() {
            kind if kind.is_block_device() || kind.is_char_device() => {
                Source::Device(FileType::from_raw_mode(file.mode()), file.rdev())
            }
            kind => {
                let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
                Source::Mount { tree: mount::open_tree(CWD, source, flags)?, is_directory: kind.is_dir() }
            }
        };
        Ok(Self { source, target: target.into(), is_writable })
    }

    fn attach(self) -> io::Result<()> {
        let Self { source, target, is_writable } = self;
        fs::create_dir_all(target.parent().unwrap_or(&target))?;
        let (tree, is_directory) = match source {
            Source::Mount { tree, is_directory } => (tree, is_directory),
            Source::Device(kind, number) => {
                let mode = Mode::from_raw_mode(if is_writable { 0o666 } else { 0o444 });
                return Ok(rustix::fs::mknodat(CWD, &target, kind, mode, number)?);
            }
        };
        if is_directory {
            fs::create_dir_all(&target)?
        } else {
            drop(File::create_new(&target)?)
        }
        mount::move_mount(tree, "", CWD, &target, MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)?;
        if !is_writable {
            let flags = MountFlags::BIND | MountFlags::RDONLY | MountFlags::NOSUID | MountFlags::NODEV;
            mount::mount_remount(&target, flags, c"")?;
        }
        Ok(())
    }
}
