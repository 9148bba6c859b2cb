//! The system calls that a VMM may make. Firecracker's releases narrow them further, thread by thread.

use std::collections::BTreeMap;
use std::io;

use anyhow::Result;
use libc::*;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    TargetArch,
};

#[rustfmt::skip]
const ALLOWED: &[c_long] = &[
    // Descriptors
    SYS_read, SYS_readv, SYS_pread64, SYS_preadv, SYS_preadv2, SYS_write, SYS_writev, SYS_pwrite64, SYS_pwritev,
    SYS_pwritev2, SYS_lseek, SYS_fsync, SYS_fdatasync, SYS_ftruncate, SYS_fallocate, SYS_ioctl, SYS_fcntl, SYS_close,
    SYS_dup, SYS_dup2, SYS_dup3, SYS_pipe, SYS_pipe2, SYS_fadvise64, SYS_eventfd2, SYS_signalfd4, SYS_memfd_create,
    // Paths
    SYS_open, SYS_openat, SYS_access, SYS_stat, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_statfs, SYS_fstatfs,
    SYS_readlink, SYS_getcwd, SYS_getdents64, SYS_unlink,
    // Its control socket
    SYS_bind, SYS_listen, SYS_accept4, SYS_getsockname, SYS_getpeername, SYS_getsockopt, SYS_setsockopt, SYS_shutdown,
    SYS_recvfrom, SYS_recvmsg, SYS_sendto, SYS_sendmsg,
    // Waiting
    SYS_poll, SYS_ppoll, SYS_epoll_create1, SYS_epoll_ctl, SYS_epoll_wait, SYS_epoll_pwait, SYS_futex, SYS_sched_yield,
    SYS_nanosleep, SYS_clock_nanosleep, SYS_clock_gettime, SYS_gettimeofday, SYS_timerfd_create, SYS_timerfd_settime,
    SYS_timerfd_gettime, SYS_restart_syscall,
    // Memory
    SYS_brk, SYS_munmap, SYS_mprotect, SYS_madvise, SYS_mincore, SYS_msync, SYS_membarrier,
    // Signals
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigtimedwait, SYS_rt_sigpending, SYS_sigaltstack,
    SYS_tkill, SYS_tgkill,
    // Itself
    SYS_execve, SYS_setpgid, SYS_wait4, SYS_exit, SYS_exit_group, SYS_arch_prctl, SYS_prctl, SYS_seccomp, SYS_prlimit64,
    SYS_set_tid_address, SYS_set_robust_list, SYS_rseq, SYS_sched_getaffinity, SYS_getpid, SYS_gettid, SYS_getuid,
    SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getrandom, SYS_uname, SYS_sysinfo,
];

/// Enough for the pages that KVM shares with a vCPU, and for Firecracker's ring of buffers.
const MAX_SHARED_MAPPING: u64 = 16 << 10;
const NEW_NAMESPACES: c_int =
    CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWNET | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP;

pub(super) struct Filters([BpfProgram; 2]);

impl Filters {
    pub(super) fn compile() -> Result<Self> {
        let int = |index, test, value: c_int| {
            SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value.cast_unsigned().into())
        };
        let lacks = |index, flags: c_int| int(index, SeccompCmpOp::MaskedEq(flags.cast_unsigned().into()), 0);
        let at_most =
            |index, value| SeccompCondition::new(index, SeccompCmpArgLen::Qword, SeccompCmpOp::Le, value);

        let mut rules: BTreeMap<_, _> = ALLOWED.iter().map(|call| (*call, Vec::new())).collect();
        for (call, conditions) in [
            (SYS_socket, vec![int(0, SeccompCmpOp::Eq, AF_UNIX)?]),
            (SYS_socketpair, vec![int(0, SeccompCmpOp::Eq, AF_UNIX)?]),
            (SYS_clone, vec![lacks(0, NEW_NAMESPACES)?]),
            // QEMU opens the memory file for writing, so a shared mapping could change pages that other VMs map.
            // Small ones at offset 0 are allowed: no guest uses those first pages once it has booted.
            (SYS_mmap, vec![lacks(3, MAP_SHARED)?]),
            (SYS_mmap, vec![at_most(1, MAX_SHARED_MAPPING)?, at_most(5, 0)?]),
        ] {
            rules.entry(call).or_default().push(SeccompRule::new(conditions)?);
        }
        let filter = |rules, otherwise, action| -> Result<BpfProgram> {
            Ok(SeccompFilter::new(rules, otherwise, action, TargetArch::x86_64)?.try_into()?)
        };
        Ok(Self([
            // QEMU's balloon punches holes in the memory file, and frees nothing unless that seems to work.
            filter([(SYS_fallocate, Vec::new())].into(), SeccompAction::Allow, SeccompAction::Errno(0))?,
            // ENOSYS looks like an older kernel, so a newer C library falls back to the calls that are listed.
            filter(rules, SeccompAction::Errno(ENOSYS.cast_unsigned()), SeccompAction::Allow)?,
        ]))
    }

    /// Applies the filters to this thread and to every process that it starts.
    pub(super) fn apply(&self) -> io::Result<()> {
        self.0.iter().try_for_each(|program| seccompiler::apply_filter(program)).map_err(io::Error::other)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_not_listed_is_refused() {
        let (filters, file) = (Filters::compile().unwrap(), tempfile::tempfile().unwrap());
        let file = c_long::from(std::os::fd::AsRawFd::as_raw_fd(&file));
        let map = |length, flags: c_int, offset| {
            (SYS_mmap, [0, length, PROT_WRITE.into(), flags.into(), file, offset])
        };
        let with = |call, first: c_int, second: c_int| (call, [first.into(), second.into(), 0, 0, 0, 0]);
        let cases = [
            (map(1 << 20, MAP_PRIVATE, 4096), true),
            (map(12 << 10, MAP_SHARED, 0), true),
            (map(1 << 20, MAP_SHARED, 0), false),
            (map(4096, MAP_SHARED_VALIDATE, 1 << 32), false),
            (with(SYS_socket, AF_UNIX, SOCK_STREAM), true),
            (with(SYS_socket, AF_INET, SOCK_STREAM), false),
            // The kernel itself would refuse this pair of flags, with another error.
            (with(SYS_clone, CLONE_NEWUSER | CLONE_FS, 0), false),
            (with(SYS_unshare, 0, 0), false),
            (with(SYS_fallocate, -1, 0), true),
        ];
        let confined = move || {
            filters.apply().unwrap();
            for ((call, [a, b, c, d, e, f]), is_allowed) in cases {
                // SAFETY: none of these calls touches memory that is in use.
                let error = (unsafe { syscall(call, a, b, c, d, e, f) } < 0).then(io::Error::last_os_error);
                assert_eq!(
                    error.and_then(|error| error.raw_os_error()),
                    (!is_allowed).then_some(ENOSYS),
                    "{call} {a} {b}"
                );
            }
        };
        std::thread::spawn(confined).join().unwrap();
    }
}
