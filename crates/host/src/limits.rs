//! This process's resource limits.

use std::io;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// macOS sets no hard limit on open files, but may refuse a soft one above this.
const OPEN_MAX: u64 = 10_240;

/// Allows as many open files as the system does. The usual soft limit is 1,024 on Linux and 256 on macOS.
pub fn raise_file_limit() -> io::Result<()> {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = maximum.or(current.map(|current| current.max(OPEN_MAX)));
    Ok(setrlimit(Resource::Nofile, Rlimit { current, maximum })?)
}
