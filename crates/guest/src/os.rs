//! Small wrappers around the operating system.

use std::ffi::CStr;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};
use std::{fs, io};

use rustix::mount::MountFlags;

use crate::error::Context;

/// A path to an open file, for files that cannot be reached from the sandbox's root.
pub(crate) fn path_of(descriptor: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", descriptor.as_raw_fd()).into()
}

pub(crate) fn shell() -> &'static str {
    if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" }
}

pub(crate) fn since_epoch() -> Duration {
    UNIX_EPOCH.elapsed().unwrap_or_default()
}

/// A file that cannot be read counts as empty. It may be a service's, so a pipe or a huge one must not hold up the agent.
pub(crate) fn read_text(path: impl AsRef<Path>) -> String {
    const MAX_TEXT: u64 = 16 << 20;
    let mut bytes = Vec::new();
    let file = fs::File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path);
    let _ = file.and_then(|file| file.take(MAX_TEXT).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

/// The paths in a directory. One that cannot be read counts as empty.
pub(crate) fn children(directory: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The number after the word `name` in a file like `/proc/meminfo`, or 0.
pub(crate) fn field(text: &str, name: &str) -> u64 {
    let number = text.split_whitespace().skip_while(|word| *word != name).nth(1);
    number.and_then(|number| number.parse().ok()).unwrap_or(0)
}

/// Turns the return value of a libc call into a result.
pub(crate) fn check(status: impl Into<i64>) -> io::Result<()> {
    if status.into() == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Creates the mount point `place` if it is missing.
pub(crate) fn mount(source: &str, place: &str, kind: &str, flags: MountFlags, data: &CStr) -> io::Result<()> {
    fs::create_dir_all(place)?;
    rustix::mount::mount(source, place, kind, flags, data).context(format!("mount {source} as {kind}"))
}

/// Like `mkdir -p`, and gives each new directory this owner.
pub(crate) fn create_directories(path: &Path, (uid, gid): (u32, u32)) -> io::Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|directory| !directory.is_dir()).collect();
    for directory in missing.into_iter().rev() {
        match fs::create_dir(directory) {
            // Another request made it meanwhile.
            Err(_) if directory.is_dir() => {}
            made => made
                .and_then(|()| std::os::unix::fs::chown(directory, Some(uid), Some(gid)))
                .context(directory.display())?,
        }
    }
    Ok(())
}
