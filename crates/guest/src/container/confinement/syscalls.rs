//! Refuses the system calls that Docker's default profile refuses, to 64-bit and 32-bit programs alike.
//!
//! Calls that the kernel itself refuses without the same capability, such as `reboot`, need no entry.

use std::io;

use libc::*;
use rustix::thread::CapabilitySet;

use crate::os;

const NEVER: CapabilitySet = CapabilitySet::empty();
const ADMIN: CapabilitySet = CapabilitySet::SYS_ADMIN;
/// Each entry has calls, by their numbers on x86-64 and on i386, and the capabilities of which any one allows them.
#[rustfmt::skip]
const REFUSED: &[(CapabilitySet, &[(c_long, c_long)])] = &[
    (NEVER, &[
        (SYS_add_key, 286), (SYS_request_key, 287), (SYS_keyctl, 288), (SYS_io_uring_setup, 425), (SYS_io_uring_enter, 426),
        (SYS_io_uring_register, 427), (SYS_userfaultfd, 374), (SYS_pivot_root, 217), (SYS_migrate_pages, 294),
        (SYS_move_pages, 317), (SYS_kexec_load, 283), (SYS_kexec_file_load, 283), (SYS_swapon, 87), (SYS_swapoff, 115),
        (SYS_sysfs, 135), (SYS_ustat, 62), (SYS_uselib, 86),
    ]),
    (ADMIN, &[
        (SYS_mount, 21), (SYS_umount2, 22), (SYS_umount2, 52), (SYS_open_tree, 428), (SYS_move_mount, 429), (SYS_fsopen, 430),
        (SYS_fsconfig, 431), (SYS_fsmount, 432), (SYS_fspick, 433), (SYS_mount_setattr, 442), (SYS_setns, 346),
        (SYS_unshare, 310), (SYS_fanotify_init, 338), (SYS_quotactl, 131), (SYS_quotactl_fd, 443),
    ]),
    (ADMIN.union(CapabilitySet::BPF), &[(SYS_bpf, 357)]),
    (ADMIN.union(CapabilitySet::PERFMON), &[(SYS_perf_event_open, 336)]),
    (ADMIN.union(CapabilitySet::SYSLOG), &[(SYS_syslog, 103)]),
    (CapabilitySet::DAC_READ_SEARCH, &[(SYS_open_by_handle_at, 342)]),
    (CapabilitySet::SYS_PTRACE, &[(SYS_kcmp, 349), (SYS_pidfd_getfd, 438), (SYS_process_madvise, 440)]),
    (CapabilitySet::SYS_NICE, &[
        (SYS_mbind, 274), (SYS_get_mempolicy, 275), (SYS_set_mempolicy, 276), (SYS_set_mempolicy_home_node, 450),
    ]),
];
/// Linux's own, 32-bit Linux, each of those with the version of Linux 2.6, and the question which is in force.
const PERSONALITIES: [u32; 5] = [0, 8, 0x2_0000, 0x2_0008, u32::MAX];
const NEW_NAMESPACES: c_int =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;

/// Offsets in `seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const FIRST_ARGUMENT: u32 = 16;

/// Classic BPF's operations.
const LOAD: u16 = 0x20;
const AND: u16 = 0x54;
const JUMP: u16 = 0x05;
const IF_EQUAL: u16 = 0x15;
const IF_ANY_BIT: u16 = 0x45;
const RETURN: u16 = 0x06;

pub(in crate::container) struct SyscallFilter(Vec<sock_filter>);

impl SyscallFilter {
    pub(in crate::container) fn new(capabilities: CapabilitySet) -> Self {
        const X86_64: u32 = 0xC000_003E;
        let [wide, narrow] = [true, false].map(|is_wide| rules(capabilities, is_wide));
        let choice =
            [step(LOAD, ARCHITECTURE), branch(IF_EQUAL, X86_64, 1, 0), step(JUMP, number(wide.len()))];
        Self([choice.into(), wide, narrow].concat())
    }

    /// The caller needs `CAP_SYS_ADMIN`, so that set-user-ID programs still work. This only makes a system call.
    pub(in crate::container) fn apply(&self) -> io::Result<()> {
        let program = sock_fprog { len: number(self.0.len()), filter: self.0.as_ptr().cast_mut() };
        // SAFETY: the call only reads the program, which outlives it.
        os::check(unsafe { prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const program) })
    }
}

fn rules(capabilities: CapabilitySet, is_wide: bool) -> Vec<sock_filter> {
    /// An x32 program's calls have this bit, and else the same numbers.
    const X32: u32 = 0x4000_0000;
    let refuse = |error: c_int| step(RETURN, SECCOMP_RET_ERRNO | error.cast_unsigned());
    let allow = step(RETURN, SECCOMP_RET_ALLOW);
    let mut program = vec![step(LOAD, NUMBER), step(AND, !X32)];
    let mut on = |(wide, narrow), steps: &[sock_filter]| {
        program.push(branch(IF_EQUAL, number(if is_wide { wide } else { narrow }), 0, number(steps.len())));
        program.extend(steps);
    };
    let refused = REFUSED.iter().filter(|(needed, _)| !capabilities.intersects(*needed));
    refused.flat_map(|(_, calls)| *calls).for_each(|call| on(*call, &[refuse(EPERM)]));
    let argument = step(LOAD, FIRST_ARGUMENT);
    if !capabilities.contains(ADMIN) {
        let has_namespace = branch(IF_ANY_BIT, NEW_NAMESPACES.cast_unsigned(), 0, 1);
        on((SYS_clone, 120), &[argument, has_namespace, refuse(EPERM), allow]);
        // A filter cannot see its flags. This error makes the C library use `clone`.
        on((SYS_clone3, 435), &[refuse(ENOSYS)]);
    }
    on(
        (SYS_socket, 359),
        &[argument, branch(IF_EQUAL, AF_VSOCK.cast_unsigned(), 0, 1), refuse(EPERM), allow],
    );
    let known =
        PERSONALITIES.into_iter().flat_map(|personality| [branch(IF_EQUAL, personality, 0, 1), allow]);
    on((SYS_personality, 136), &Vec::from_iter([argument].into_iter().chain(known).chain([refuse(EPERM)])));
    program.push(allow);
    program
}

fn step(code: u16, k: u32) -> sock_filter {
    branch(code, k, 0, 0)
}

/// Skips `jt` steps if the test holds, and else `jf`.
fn branch(code: u16, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code, jt, jf, k }
}

fn number<T>(value: impl TryInto<T>) -> T {
    value.try_into().ok().expect("the filter is short, and its numbers are small")
}
