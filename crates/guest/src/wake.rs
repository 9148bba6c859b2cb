//! Refreshes what goes stale in a paused or restored guest: the clock, the random state and the sandbox's variables.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::time::Duration;

use rustix::thread::{CpuSet, clock_nanosleep_absolute, sched_getaffinity, sched_setaffinity};
use rustix::time::{ClockId, Timespec};

use crate::os;

pub(crate) fn set_clock(now: Duration) -> io::Result<()> {
    Ok(rustix::time::clock_settime(ClockId::Realtime, now.try_into().map_err(io::Error::other)?)?)
}

/// Each CPU's hardware timer still counts down from before the clock jumped. Setting a timer that is long overdue makes
/// the kernel program it anew.
pub(crate) fn reprogram_timers() -> io::Result<()> {
    let all = sched_getaffinity(None)?;
    for cpu in (0..CpuSet::MAX_CPU).filter(|cpu| all.is_set(*cpu)) {
        let mut one = CpuSet::new();
        one.set(cpu);
        // This fails only for a CPU that has just gone offline, and so has no timers.
        let _ = sched_setaffinity(None, &one)
            .and_then(|()| clock_nanosleep_absolute(ClockId::Monotonic, &Timespec { tv_sec: 0, tv_nsec: 1 }));
    }
    Ok(sched_setaffinity(None, &all)?)
}

/// Writes `/dev/environ`, in the format of `/proc/PID/environ`, for processes that a template or a parent started.
pub(crate) fn publish_variables(env: &BTreeMap<String, String>) -> io::Result<()> {
    let entries: String = env.iter().flat_map(|(name, value)| [name, "=", value, "\0"]).collect();
    // The file is rewritten in place, so that it keeps any owner that root has given it.
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open("/dev/environ")?;
    file.write_all(entries.as_bytes())
}

/// Holds `/dev/urandom` open from boot, because users may change `/dev`.
pub(crate) struct Randomness(File);

impl Randomness {
    pub(crate) fn open() -> io::Result<Self> {
        File::open("/dev/urandom").map(Self)
    }

    pub(crate) fn reseed(&self, entropy: [u8; 32]) -> io::Result<()> {
        /// `rand_pool_info`
        #[repr(C)]
        struct Credit {
            bits: i32,
            length: i32,
            bytes: [u8; 32],
        }
        const RNDADDENTROPY: libc::Ioctl = 0x4008_5203;
        // New entropy alone would take effect only at the next periodic reseed.
        const RNDRESEEDCRNG: libc::Ioctl = 0x5207;

        let credit = Credit { bits: 256, length: 32, bytes: entropy };
        for request in [RNDADDENTROPY, RNDRESEEDCRNG] {
            // SAFETY: the first request reads a `rand_pool_info` of the stated length; the second reads nothing.
            os::check(unsafe { libc::ioctl(self.0.as_raw_fd(), request, &raw const credit) })?;
        }
        Ok(())
    }
}
