//! Files in `/proc`. They are parsed as bytes, because a process may give itself a name that is not UTF-8.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::str::FromStr;

// Fields of `/proc/PID/stat`, as proc(5) numbers them.
pub(super) const STATE: usize = 3;
pub(super) const USER_TIME: usize = 14;
pub(super) const SYSTEM_TIME: usize = 15;
pub(super) const START_TIME: usize = 22;
pub(super) const EXIT_CODE: usize = 52;

pub(super) fn stat_field<T: FromStr>(stat: &[u8], number: usize) -> Option<T> {
    // The second field is the process's name in parentheses, and may itself contain spaces and parentheses.
    let rest = stat.rsplit(|byte| *byte == b')').next()?;
    str::from_utf8(rest).ok()?.split_whitespace().nth(number - STATE)?.parse().ok()
}

/// A text that changes whenever the host boots. It ends in a newline.
pub fn boot_id() -> io::Result<String> {
    fs::read_to_string("/proc/sys/kernel/random/boot_id")
}

/// A short path to `name` in `directory`, valid in this process while `directory` stays open.
pub fn path_in(directory: &File, name: impl AsRef<Path>) -> PathBuf {
    Path::new(&format!("/proc/self/fd/{}", directory.as_raw_fd())).join(name)
}

/// The first two numbers of a kernel's release, such as `6.12.3-cloud`.
pub fn kernel_version(release: &str) -> Vec<u32> {
    release.split(['.', '-']).take(2).map_while(|number| number.parse().ok()).collect()
}
