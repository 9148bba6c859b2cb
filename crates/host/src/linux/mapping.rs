//! The pages that a process has read and written through a private mapping of a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::process::Process;

const PAGE: usize = 4096;
const PAGES_AT_ONCE: usize = 8192;
// Bits of an entry in `/proc/PID/pagemap`.
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// Where a process has mapped a whole file. It can be sent to another process, which can then read the pages.
#[derive(Serialize, Deserialize)]
pub struct Mapping {
    pid: libc::pid_t,
    parts: Vec<Run>,
}

/// Consecutive pages of a mapping.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    address: usize,
    pub length: usize,
    /// The position in the file.
    pub offset: u64,
}

impl Run {
    /// Short enough to stay in a CPU's cache, and long enough that two copying threads seldom contend for a lock.
    pub const LONGEST: usize = 256 * PAGE;

    fn part(self, skipped: usize, length: usize) -> Self {
        let length = length.min(self.length - skipped);
        Self { address: self.address + skipped, length, offset: self.offset + skipped as u64 }
    }

    pub fn cut(self, longest: usize) -> impl Iterator<Item = Self> {
        (0..self.length).step_by(longest).map(move |skipped| self.part(skipped, longest))
    }
}

impl Mapping {
    /// Finds `file` in the memory of `process`. It is async because the file's FUSE server may be stuck.
    pub async fn find(process: &Process, file: &Path) -> io::Result<Self> {
        let file = tokio::fs::metadata(file).await?;
        let device = format!("{:02x}:{:02x}", rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
        let parse = |line: &str| {
            let hex = |text| usize::from_str_radix(text, 16).ok();
            let [range, _, offset, its_device, inode] = *line.split(' ').collect::<Vec<_>>().first_chunk()?;
            let (start, end) =
                range.split_once('-').filter(|_| its_device == device && inode.parse() == Ok(file.ino()))?;
            Some(Run { address: hex(start)?, length: hex(end)? - hex(start)?, offset: hex(offset)? as u64 })
        };
        let maps = tokio::fs::read(process.proc_file("maps")).await?;
        let parts: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(parse).collect();
        match parts.iter().map(|part| part.length as u64).sum::<u64>() {
            total if total == file.len() => Ok(Self { pid: process.pid(), parts }),
            total => Err(io::Error::other(format!("{total} of {} bytes are mapped", file.len()))),
        }
    }

    /// The pages that the process has written to. Copy-on-write has made them anonymous.
    pub fn written(&self) -> io::Result<Vec<Run>> {
        self.runs(|flags| flags & (PRESENT | SWAPPED) != 0 && flags & FILE_BACKED == 0)
    }

    pub fn resident(&self) -> io::Result<Vec<Run>> {
        self.runs(|flags| flags & PRESENT != 0)
    }

    fn runs(&self, fits: impl Fn(u64) -> bool) -> io::Result<Vec<Run>> {
        let fits = |entry: &[u8; 8]| fits(u64::from_ne_bytes(*entry));
        let pagemap = File::open(format!("/proc/{}/pagemap", self.pid))?;
        let mut runs = Vec::new();
        let mut entries = vec![[0; 8]; PAGES_AT_ONCE];
        for window in self.parts.iter().flat_map(|part| part.cut(PAGES_AT_ONCE * PAGE)) {
            let entries = &mut entries[..window.length / PAGE];
            pagemap.read_exact_at(entries.as_flattened_mut(), (window.address / PAGE * 8) as u64)?;
            let mut skipped = 0;
            for alike in entries.chunk_by(|a, b| fits(a) == fits(b)) {
                if fits(&alike[0]) {
                    runs.extend(window.part(skipped, alike.len() * PAGE).cut(Run::LONGEST));
                }
                skipped += alike.len() * PAGE;
            }
        }
        Ok(runs)
    }

    /// Copies `run` into `buffer` and returns the filled part. Reading `/proc/PID/mem` would copy twice.
    pub fn read<'a>(&self, run: Run, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let buffer = &mut buffer[..run.length];
        let iovec = |iov_base| libc::iovec { iov_base, iov_len: run.length };
        let local = iovec(buffer.as_mut_ptr().cast());
        let remote = iovec(std::ptr::without_provenance_mut(run.address));
        // SAFETY: the kernel writes only to `local`, which is `buffer`, and checks `remote` against the other process.
        match usize::try_from(unsafe { libc::process_vm_readv(self.pid, &local, 1, &remote, 1, 0) }) {
            Ok(length) if length == run.length => Ok(buffer),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
