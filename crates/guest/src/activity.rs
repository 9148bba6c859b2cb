//! Decides whether the sandbox has work that putting it to sleep would delay. When in doubt, the answer is yes.
//!
//! Only an API call wakes a sandbox. So a process that waits for a timer or for a remote reply counts as working,
//! however little CPU it uses. Servers are the exception: nearly all keep a timer, but they exist to answer calls.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use aenv_guest_protocol::control::Activity;
use aenv_guest_protocol::link::GATEWAY;

use crate::os::{children, read_text};

const TICK: Duration = Duration::from_millis(10);
const KERNEL_THREAD: u64 = 0x0020_0000;

pub(crate) fn measure() -> Activity {
    let mut activity = Activity::default();
    let mut networks = HashMap::new();
    for process in children("/proc") {
        let pid = process.file_name().and_then(|name| name.to_str()?.parse::<u64>().ok());
        let Some(pid) = pid.filter(|pid| *pid != 1) else { continue };
        let stat = read_text(process.join("stat"));
        let fields = fields(&stat);
        let number = |index: usize| fields.get(index).and_then(|text| text.parse::<u64>().ok()).unwrap_or(0);
        if number(6) & KERNEL_THREAD != 0 {
            continue;
        }
        // Fields 11 to 14 are the CPU times of the process and of the children that it has reaped.
        activity.cpu_time += TICK * (11..15).map(number).sum::<u64>().try_into().unwrap_or(u32::MAX);
        activity.pid_sum += pid;

        let namespace = process.join("ns/net").read_link().unwrap_or_default();
        let network = networks.entry(namespace).or_insert_with(|| Network::of(&process));
        let wait = |task: PathBuf| Wait::of(&read_text(task.join("stat")), &read_text(task.join("syscall")));
        let waits: Vec<_> = children(process.join("task")).map(wait).collect();
        activity.is_working |= waits.contains(&Wait::Timer)
            || network.has_remote_peer
            || ((waits.contains(&Wait::EventOrTimer) || has_timer(&process))
                && !network.is_served_by(&process));
    }
    activity
}

/// The fields of a `stat` file that follow the program's name.
fn fields(stat: &str) -> Vec<&str> {
    stat.rsplit(')').next().unwrap_or_default().split_whitespace().collect()
}

/// What a thread waits for.
#[derive(Debug, PartialEq)]
enum Wait {
    Event,
    EventOrTimer,
    /// This also covers a thread that is running, or waiting for the disk.
    Timer,
}

impl Wait {
    /// `call` is a system call's number and then its arguments, as `/proc` shows them.
    fn of(stat: &str, call: &str) -> Self {
        if matches!(fields(stat).first(), Some(&("R" | "D"))) {
            return Self::Timer;
        }
        let words: Vec<_> = call.split_whitespace().collect();
        let argument = |index: usize| u64::from_str_radix(words.get(1 + index)?.strip_prefix("0x")?, 16).ok();
        let is_set = |index| argument(index) != Some(0);
        let has_milliseconds = |index| argument(index).is_some_and(|number| number & (1 << 31) == 0);
        let (has_event, has_timer) = match words.first().map(|number| number.parse()) {
            // `pause` usually waits for an alarm, which `/proc` does not show.
            Some(Err(_) | Ok(libc::SYS_nanosleep | libc::SYS_clock_nanosleep | libc::SYS_pause)) => {
                (false, true)
            }
            Some(Ok(libc::SYS_select | libc::SYS_pselect6)) => (is_set(0), is_set(4)),
            Some(Ok(libc::SYS_poll)) => (is_set(1), has_milliseconds(2)),
            Some(Ok(libc::SYS_ppoll)) => (is_set(1), is_set(2)),
            Some(Ok(libc::SYS_epoll_wait | libc::SYS_epoll_pwait)) => (true, has_milliseconds(3)),
            Some(Ok(libc::SYS_futex | libc::SYS_epoll_pwait2)) => (true, is_set(3)),
            Some(Ok(libc::SYS_rt_sigtimedwait)) => (true, is_set(2)),
            Some(Ok(libc::SYS_restart_syscall | libc::SYS_io_uring_enter)) => (true, true),
            _ => (true, false),
        };
        match (has_event, has_timer) {
            (_, false) => Self::Event,
            (true, true) => Self::EventOrTimer,
            (false, true) => Self::Timer,
        }
    }
}

/// Whether the process has a POSIX timer or an armed timerfd.
fn has_timer(process: &Path) -> bool {
    let is_armed =
        |info: &str| info.lines().any(|line| line.starts_with("it_value:") && !line.ends_with("(0, 0)"));
    !read_text(process.join("timers")).is_empty()
        || children(process.join("fdinfo")).any(|file| is_armed(&read_text(file)))
}

/// The sockets of one namespace.
#[derive(Default)]
struct Network {
    /// The listening sockets, named as the links in `/proc/PID/fd` name them.
    listening: HashSet<PathBuf>,
    /// Whether there is a TCP connection to anything but the guest itself or the host's proxy.
    has_remote_peer: bool,
}

impl Network {
    fn of(process: &Path) -> Self {
        let table = |name| read_text(process.join("net").join(name));
        Self::parse(&(table("tcp") + &table("tcp6")), &table("unix"))
    }

    fn parse(tcp: &str, unix: &str) -> Self {
        const ESTABLISHED: &str = "01";
        const CONNECTING: &str = "02";
        const SENDING_LAST: &str = "04";
        const SENT_ALL: &str = "05";
        const LISTENING: &str = "0A";
        const ACCEPTS: &str = "00010000";
        let mut network = Self::default();
        for row in tcp.lines().chain(unix.lines()) {
            match row.split_whitespace().collect::<Vec<_>>()[..] {
                [_, _, _, LISTENING, _, _, _, _, _, inode, ..] | [_, _, _, ACCEPTS, _, _, inode, ..] => {
                    network.listening.insert(format!("socket:[{inode}]").into());
                }
                // Inode 0 means that the process has closed the socket, and only the kernel still holds it.
                [_, _, _, SENDING_LAST | SENT_ALL, _, _, _, _, _, "0", ..] => {}
                [_, own, peer, ESTABLISHED | CONNECTING | SENDING_LAST | SENT_ALL, ..] => {
                    let is_local =
                        |ip: IpAddr| ip.is_loopback() || ip == GATEWAY.address || Some(ip) == address(own);
                    network.has_remote_peer |= !address(peer).is_some_and(is_local);
                }
                _ => {}
            }
        }
        network
    }

    fn is_served_by(&self, process: &Path) -> bool {
        children(process.join("fd")).flat_map(fs::read_link).any(|target| self.listening.contains(&target))
    }
}

/// Parses an address from `/proc/net/tcp`, which prints 32-bit words in the CPU's byte order and then the port.
fn address(text: &str) -> Option<IpAddr> {
    let mut bytes = hex::decode(text.split_once(':')?.0).ok()?;
    bytes.chunks_mut(4).for_each(<[u8]>::reverse);
    match <[u8; 4]>::try_from(bytes) {
        Ok(four) => Some(Ipv4Addr::from(four).into()),
        Err(bytes) => Some(Ipv6Addr::from(<[u8; 16]>::try_from(bytes).ok()?).to_canonical()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_wait_that_ends_by_itself_has_a_timer() {
        for (call, expected) in [
            ("running", Wait::Timer),
            ("230 0x0 0x0 0x7ffc 0x0 0x0 0x0", Wait::Timer),
            ("270 0x0 0x0 0x0 0x0 0x7ffc 0x0", Wait::Timer),
            ("7 0x7ffc 0x1 0x1f4 0x0 0x0 0x0", Wait::EventOrTimer),
            ("7 0x7ffc 0x1 0xffffffff 0x0 0x0 0x0", Wait::Event),
            ("0 0x0 0x7ffc 0x1 0x0 0x0 0x0", Wait::Event),
            ("281 0x3 0x7ffc 0x400 0xffffffffffffffff 0x0 0x8", Wait::Event),
            ("202 0x7ffc 0x80 0x0 0x0 0x0 0x0", Wait::Event),
            ("-1 0x0 0x0", Wait::Event),
            ("", Wait::Event),
        ] {
            assert_eq!(Wait::of("7 (a) D) S 1", call), expected, "{call}");
            assert_eq!(Wait::of("7 (a) S) D 1", call), Wait::Timer, "it waits for the disk");
        }
    }

    #[test]
    fn a_timer_behind_a_descriptor_counts_while_it_is_armed() {
        use rustix::time::*;
        let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC).unwrap();
        assert!(!has_timer("/proc/self".as_ref()));
        let (it_interval, it_value) = (Timespec::default(), Timespec { tv_sec: 600, tv_nsec: 0 });
        timerfd_settime(&timer, TimerfdTimerFlags::empty(), &Itimerspec { it_interval, it_value }).unwrap();
        assert!(has_timer("/proc/self".as_ref()));
    }

    #[test]
    fn only_a_connection_to_another_host_reaches_out() {
        let has_remote_peer = |peer: &str, state: &str| {
            Network::parse(&format!("0: 0500000A:9C40 {peer}:0050 {state} 0:0 0:0 0 0 0 77 1"), "")
                .has_remote_peer
        };
        let gateway = format!("{:08X}", GATEWAY.address.to_bits().swap_bytes());
        let mapped = |four: &str| format!("0000000000000000FFFF0000{four}");
        assert!(has_remote_peer("010200C0", "01") && has_remote_peer(&mapped("010200C0"), "02"));
        assert!(!has_remote_peer("010200C0", "06"));
        assert!(has_remote_peer("010200C0", "05"), "it has sent all, and waits for the reply");
        assert!(!Network::parse("0: 0500000A:9C40 010200C0:0050 05 0:0 0:0 0 0 0 0 1", "").has_remote_peer);
        for local in ["0100007F", "0500000A", &gateway, &mapped(&gateway), "00000000000000000000000001000000"]
        {
            assert!(!has_remote_peer(local, "01"), "{local}");
        }
    }
}
