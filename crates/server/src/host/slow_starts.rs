//! The host's settings that make VMs start slowly. Firecracker's guide to production hosts describes them.

use anyhow::{Result, ensure};

/// `read` gives a file's text, which is empty if there is no such file.
pub(super) fn check(read: impl Fn(&str) -> String) -> Result<String> {
    let release = aenv_host::kernel_version(&read("/proc/sys/kernel/osrelease"));
    let mounts = read("/proc/mounts");
    let is_cgroup = |mount: &&str| mount.split(' ').nth(2).is_some_and(|kind| kind.starts_with("cgroup"));
    let favors_moves = mounts.lines().filter(is_cgroup).any(|mount| mount.contains("favordynmods"));
    let splits_huge_pages = read("/sys/module/kvm/parameters/nx_huge_pages");
    let is_immune = read("/sys/devices/system/cpu/vulnerabilities/itlb_multihit").starts_with("Not affected");
    let log_level: u8 = read("/proc/sys/kernel/printk").split_whitespace().next().unwrap_or("0").parse()?;
    let has_serial_console = read("/proc/consoles").lines().any(|console| console.starts_with("ttyS"));

    let findings = [
        (
            release[..] >= [6, 0][..] && !favors_moves,
            "each move into a control group waits for the whole host: boot with cgroup_favordynmods=true, or run \
             `mount -o remount,favordynmods /sys/fs/cgroup`",
        ),
        (
            is_immune && matches!(splits_huge_pages.trim(), "Y" | "N"),
            "KVM starts a thread for each VM against a flaw that this CPU lacks: load kvm with nx_huge_pages=never",
        ),
        (
            has_serial_console && log_level > 6,
            "the kernel writes to a serial console for each new network device: boot with `quiet`",
        ),
    ];
    let found: Vec<_> = findings.iter().filter(|(applies, _)| *applies).map(|(_, text)| *text).collect();
    ensure!(found.is_empty(), "{}", found.join("; "));
    Ok("no setting is known to slow them".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn findings(changed: (&str, &str)) -> String {
        let files = [
            changed,
            ("osrelease", "6.12.1-cloud\n"),
            ("mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw,favordynmods 0 0\n"),
            ("nx_huge_pages", "never\n"),
            ("itlb_multihit", "Not affected\n"),
            ("printk", "4\t4\t1\t7\n"),
            ("consoles", "ttyS0 -W- (EC p a) 4:64\n"),
        ];
        let read = |path: &str| files.iter().find(|(name, _)| path.ends_with(name)).unwrap().1.to_owned();
        check(read).err().map(|error| error.to_string()).unwrap_or_default()
    }

    #[test]
    fn each_setting_is_named_with_its_remedy() {
        assert_eq!(findings(("nothing", "")), "");
        assert_eq!(findings(("nx_huge_pages", "")), "", "a host without KVM");
        assert!(findings(("mounts", "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0\n")).contains("favordynmods"));
        assert!(findings(("nx_huge_pages", "N\n")).contains("nx_huge_pages=never"));
        assert!(findings(("printk", "7\t4\t1\t7\n")).contains("quiet"));
    }
}
