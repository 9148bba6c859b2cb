//! A container's size, and the limits on its processes.

use aenv_api_types::docker::values;
use aenv_api_types::{Resources, units};
use aenv_guest_protocol::container::Limits;
use aenv_types::Shape;

use super::config::{HostConfig, Ulimit, unsupported};
use crate::{Error, Result};

const MIN_MEMORY: u64 = 6 << 20;
const DEFAULT_PERIOD: u64 = 100_000;

/// In the order of their numbers.
const RLIMITS: [&str; 16] = [
    "cpu",
    "fsize",
    "data",
    "stack",
    "core",
    "rss",
    "nproc",
    "nofile",
    "memlock",
    "as",
    "locks",
    "sigpending",
    "msgqueue",
    "nice",
    "rtprio",
    "rttime",
];
const CAPABILITIES: [&str; 41] = [
    "CHOWN",
    "DAC_OVERRIDE",
    "DAC_READ_SEARCH",
    "FOWNER",
    "FSETID",
    "KILL",
    "SETGID",
    "SETUID",
    "SETPCAP",
    "LINUX_IMMUTABLE",
    "NET_BIND_SERVICE",
    "NET_BROADCAST",
    "NET_ADMIN",
    "NET_RAW",
    "IPC_LOCK",
    "IPC_OWNER",
    "SYS_MODULE",
    "SYS_RAWIO",
    "SYS_CHROOT",
    "SYS_PTRACE",
    "SYS_PACCT",
    "SYS_ADMIN",
    "SYS_BOOT",
    "SYS_NICE",
    "SYS_RESOURCE",
    "SYS_TIME",
    "SYS_TTY_CONFIG",
    "MKNOD",
    "LEASE",
    "AUDIT_WRITE",
    "AUDIT_CONTROL",
    "SETFCAP",
    "MAC_OVERRIDE",
    "MAC_ADMIN",
    "SYSLOG",
    "WAKE_ALARM",
    "BLOCK_SUSPEND",
    "AUDIT_READ",
    "PERFMON",
    "BPF",
    "CHECKPOINT_RESTORE",
];

pub(super) fn limits(host: &HostConfig) -> Result<Limits> {
    if (1..MIN_MEMORY).contains(&host.memory) {
        return Err(Error::invalid("Minimum memory limit allowed is 6MB"));
    }
    let period = if host.cpu_period > 0 { host.cpu_period } else { DEFAULT_PERIOD };
    let cpu = match (host.nano_cpus, u64::try_from(host.cpu_quota).unwrap_or(0)) {
        (0, 0) => None,
        (0, quota) => Some((quota, period)),
        (nano_cpus, _) => Some((nano_cpus / (1_000_000_000 / DEFAULT_PERIOD), DEFAULT_PERIOD)),
    };
    if cpu.is_some_and(|(quota, period)| quota < 1000 || !(1000..=1_000_000).contains(&period)) {
        return Err(Error::invalid(
            "the CPU limit is out of range: give at least 1 ms in a period of 1 ms to 1 s",
        ));
    }
    Ok(Limits {
        memory_bytes: Some(host.memory).filter(|bytes| *bytes > 0),
        cpu,
        cpu_count: values::cpu_count(&host.cpuset_cpus).map_err(Error::invalid)?,
        pids: u64::try_from(host.pids_limit).ok().filter(|pids| *pids > 0),
        rlimits: host.ulimits.iter().map(rlimit).collect::<Result<_>>()?,
    })
}

fn rlimit(Ulimit { name, soft, hard }: &Ulimit) -> Result<(u32, u64, u64)> {
    let resource = (0..).zip(RLIMITS).find(|(_, known)| known == name);
    let (resource, _) = resource.ok_or_else(|| Error::invalid(format!("invalid ulimit type: {name}")))?;
    let [soft, hard] = [soft, hard].map(|limit| u64::try_from(*limit).unwrap_or(u64::MAX));
    Ok((resource, soft, hard))
}

/// The VM in which the container can use all that `limits` allow.
pub(super) fn size(host: &HostConfig, limits: &Limits, default: Shape) -> Result<Resources> {
    let saturated = |number: u64| u32::try_from(number).unwrap_or(u32::MAX);
    let by_quota = limits.cpu.map(|(quota, period)| saturated(quota.div_ceil(period)));
    let mut disk_mib = None;
    for (name, value) in &host.storage_opt {
        let bytes = units::bytes(value).ok().filter(|_| name == "size");
        disk_mib =
            Some(saturated(bytes.ok_or_else(|| unsupported(&format!("StorageOpt {name}={value}")))? >> 20));
    }
    Ok(Resources {
        vcpus: limits.cpu_count.or(by_quota).or(Some(default.vcpus)),
        memory_mib: limits.memory_bytes.map(aenv_control::memory_for).or(Some(default.memory_mib)),
        disk_mib,
    })
}

/// A service starts from Docker's default set. A container that is alone starts from all capabilities, because they reach
/// nothing outside its VM.
pub(super) fn dropped_capabilities(host: &HostConfig, is_service: bool) -> Result<u64> {
    const ALL: u64 = (1 << CAPABILITIES.len()) - 1;
    /// As `CapEff` in `/proc/self/status` shows it.
    const DOCKERS_DEFAULT: u64 = 0xA804_25FB;
    let bits = |name: &String| {
        let name = name.to_uppercase();
        match (0..).zip(CAPABILITIES).find(|(_, known)| *known == name.trim_start_matches("CAP_")) {
            Some((number, _)) => Ok(1u64 << number),
            None if name == "ALL" => Ok(ALL),
            None => Err(Error::invalid(format!("invalid CapAdd or CapDrop: unknown capability: {name:?}"))),
        }
    };
    let set = |names: &[String]| names.iter().try_fold(0, |all, name| Result::Ok(all | bits(name)?));
    let kept = match (set(&host.cap_add)?, set(&host.cap_drop)?) {
        _ if host.privileged => ALL,
        (ALL, dropped) if dropped != ALL => !dropped,
        (added, dropped) => (if is_service { DOCKERS_DEFAULT } else { ALL }) & !dropped | added,
    };
    Ok(ALL & !kept)
}

pub(super) fn has_syscall_filter(host: &HostConfig) -> bool {
    let is_off = |option: &String| option.split_once(['=', ':']) == Some(("seccomp", "unconfined"));
    !host.privileged && !host.security_opt.iter().any(is_off)
}

/// Refuses a profile, because a guest's kernel would not enforce it.
pub(super) fn denies_new_privileges(host: &HostConfig) -> Result<bool> {
    host.security_opt.iter().try_fold(false, |denies, option| {
        match option.split_once(['=', ':']).unwrap_or((option, "")) {
            ("no-new-privileges", value) => Ok(value != "false"),
            ("label", _) | (_, "unconfined") => Ok(denies),
            (name, _) => Err(unsupported(&format!("a profile in SecurityOpt {name}"))),
        }
    })
}
