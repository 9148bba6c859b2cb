//! A service's `/dev`, and the rule that lets it open no other device, even if it makes a node for one.

use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, symlink};
use std::path::PathBuf;

use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::MountFlags;

use crate::{boot, os};

/// Each has its major and minor number.
const USUAL: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
/// `ptmx`, any terminal of `/dev/pts`, and `net/tun`.
const ALSO_ALLOWED: [(u32, Option<u32>); 3] = [(5, Some(2)), (136, None), (10, Some(200))];

/// A node's path, mode and number.
pub(in crate::container) struct Device(PathBuf, u32, u64);

/// A privileged service gets all that the machine has.
pub(in crate::container) fn devices(is_privileged: bool) -> Vec<Device> {
    if !is_privileged {
        let usual = |(name, major, minor)| {
            Device(format!("/dev/{name}").into(), libc::S_IFCHR | 0o666, rustix::fs::makedev(major, minor))
        };
        return USUAL.map(usual).into();
    }
    let device = |path: PathBuf| {
        let file = path.symlink_metadata().ok().filter(|_| !path.ends_with("ptmx"))?;
        let is_device = file.file_type().is_char_device() || file.file_type().is_block_device();
        is_device.then(|| Device(path, file.mode(), file.rdev()))
    };
    ["/dev", "/dev/net"].into_iter().flat_map(os::children).filter_map(device).collect()
}

/// Call this within the service's root. It also makes the mount points for the kernel's other files.
pub(in crate::container) fn mount_devices(devices: &[Device]) -> io::Result<()> {
    os::mount("tmpfs", "/dev", "tmpfs", MountFlags::NOSUID, c"mode=755,size=65536k")?;
    let flags = MountFlags::NOSUID | MountFlags::NOEXEC;
    os::mount("devpts", "/dev/pts", "devpts", flags, c"newinstance,gid=5,mode=620,ptmxmode=666")?;
    ["/proc", "/sys", "/dev/mqueue"].into_iter().try_for_each(fs::create_dir_all)?;
    for Device(path, mode, number) in devices {
        path.parent().into_iter().try_for_each(fs::create_dir_all)?;
        rustix::fs::mknodat(CWD, path, FileType::from_raw_mode(*mode), Mode::empty(), *number)?;
        fs::set_permissions(path, PermissionsExt::from_mode(*mode))?;
    }
    symlink("pts/ptmx", "/dev/ptmx").and_then(|()| boot::link_descriptors())
}

/// Gives a control group the eBPF program that judges each use of a device.
pub(in crate::container) fn restrict_devices(group: &File) -> io::Result<()> {
    const LOAD: i32 = 5;
    const ATTACH: i32 = 8;
    const PROGRAM_TYPE: u64 = 15;
    const ATTACH_TYPE: u32 = 6;
    const ALLOW_MORE: u32 = 2;
    let program = program();
    // A `bpf_attr` for a load has the type, the length, the instructions and the license.
    let load =
        [PROGRAM_TYPE | (program.len() as u64) << 32, address(program.as_ptr()), address(c"MIT".as_ptr())];
    // SAFETY: the call only reads the structure and what that points to, which all outlive it.
    let loaded = unsafe { libc::syscall(libc::SYS_bpf, LOAD, &raw const load, size_of_val(&load)) };
    os::check(loaded)?;
    // SAFETY: the call has returned a new descriptor.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded.try_into().map_err(io::Error::other)?) };
    let attach =
        [group.as_raw_fd().cast_unsigned(), loaded.as_raw_fd().cast_unsigned(), ATTACH_TYPE, ALLOW_MORE];
    // SAFETY: the call only reads the structure.
    os::check(unsafe { libc::syscall(libc::SYS_bpf, ATTACH, &raw const attach, size_of_val(&attach)) })
}

fn address<T>(pointer: *const T) -> u64 {
    pointer.expose_provenance() as u64
}

/// `bpf_insn`: an operation, the source and destination registers, an offset and a constant.
#[repr(C)]
struct Instruction(u8, u8, i16, u32);

fn program() -> Vec<Instruction> {
    const MAKE_NODE: u32 = 1;
    const CHARACTER: u32 = 2;
    // Register 1 points to the device's type and the kind of access, 16 bits each, and then to its two numbers.
    let [kind, access, major, minor] = [2, 3, 4, 5];
    let load = |register: u8, offset| Instruction(0x61, 0x10 | register, offset, 0);
    let skip_unless = |register, value, count| Instruction(0x55, register, count, value);
    let finish = |is_allowed: bool| [Instruction(0xB7, 0, 0, is_allowed.into()), Instruction(0x95, 0, 0, 0)];
    let [keep_low_half, keep_high_half] =
        [Instruction(0x57, kind, 0, 0xFFFF), Instruction(0x77, access, 0, 16)];

    let mut program =
        vec![load(kind, 0), keep_low_half, load(access, 0), keep_high_half, load(major, 4), load(minor, 8)];
    program.push(skip_unless(access, MAKE_NODE, 2));
    program.extend(finish(true));
    for (own_major, own_minor) in
        USUAL.map(|(_, major, minor)| (major, Some(minor))).into_iter().chain(ALSO_ALLOWED)
    {
        let tests =
            [(kind, CHARACTER), (major, own_major)].into_iter().chain(own_minor.map(|own| (minor, own)));
        let distances = (2..4 + i16::from(own_minor.is_some())).rev();
        program.extend(
            tests.zip(distances).map(|((register, value), count)| skip_unless(register, value, count)),
        );
        program.extend(finish(true));
    }
    program.extend(finish(false));
    program
}
