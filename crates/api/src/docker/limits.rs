//! A container's size, and the limits on its processes.

use aenv_api_types::docker::values;
use aenv_api_types::{Resources, units};
use aenv_guest_protocol::container::Limits;
use aenv_types::Shape;

use super::config::{Config, HostConfig, Ulimit, unsupported};
use crate::{Error, Result};

const MIN_MEMORY: u64 = 6 << 20;
/// What the guest's kernel and agent need, beside a 32nd of the memory for the tables that describe it.
const KERNEL_MIB: u64 = 128;
/// Sizes are rounded up to this, so that similar containers share a base snapshot.
const STEP_MIB: u64 = 64;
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
    let memory = limits.memory_bytes.map(|bytes| bytes.div_ceil(1 << 20));
    let memory = memory.map(|mib| (mib + mib / 32 + KERNEL_MIB).next_multiple_of(STEP_MIB));
    let by_quota = limits.cpu.map(|(quota, period)| saturated(quota.div_ceil(period)));
    let mut disk_mib = None;
    for (name, value) in &host.storage_opt {
        let bytes = units::bytes(value).ok().filter(|_| name == "size");
        disk_mib =
            Some(saturated(bytes.ok_or_else(|| unsupported(&format!("StorageOpt {name}={value}")))? >> 20));
    }
    Ok(Resources {
        vcpus: values::cpu_count(&host.cpuset_cpus)
            .map_err(Error::invalid)?
            .or(by_quota)
            .or(Some(default.vcpus)),
        memory_mib: memory.map(saturated).or(Some(default.memory_mib)),
        disk_mib,
    })
}

/// A container's root has every capability, because they reach nothing outside its VM. Some may be taken away.
pub(super) fn dropped_capabilities(config: &Config) -> Result<u64> {
    let bits = |name: &str| {
        let name = name.to_uppercase();
        match (0..).zip(CAPABILITIES).find(|(_, known)| *known == name.trim_start_matches("CAP_")) {
            Some((number, _)) => Ok(1u64 << number),
            None if name == "ALL" => Ok((1 << CAPABILITIES.len()) - 1),
            None => Err(Error::invalid(format!("invalid CapAdd or CapDrop: unknown capability: {name:?}"))),
        }
    };
    let dropped =
        config.host_config.cap_drop.iter().try_fold(0, |all, name| Result::Ok(all | bits(name)?))?;
    config.added_capabilities().into_iter().try_fold(dropped, |left, name| Ok(left & !bits(name)?))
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
