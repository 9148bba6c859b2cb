//! The pages that a process has read and written through a private mapping of a file.

use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::Process;

const PAGE: usize = 4096;
const PAGES_AT_ONCE: usize = 8192;
const PRESENT: u64 = 1 << 63;
const SWAPPED: u64 = 1 << 62;
const FILE_BACKED: u64 = 1 << 61;

/// All of a file, in a process's memory. It means the same in any other process.
#[derive(Serialize, Deserialize)]
pub struct Mapping {
    pid: libc::pid_t,
    parts: Vec<Run>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Run {
    address: usize,
    pub length: usize,
    /// In the file.
    pub offset: u64,
}

impl Run {
    /// Few enough bytes to stay in a CPU's cache, and enough that two copiers seldom hand their lock over.
    pub const LONGEST: usize = 256 * PAGE;

    fn part(self, skipped: usize, length: usize) -> Self {
        let length = length.min(self.length - skipped);
        Self { address: self.address + skipped, length, offset: self.offset + skipped as u64 }
    }

    pub fn cut(self, longest: usize) -> impl Iterator<Item = Self> {
        (0..self.length).step_by(longest).map(move |skipped| self.part(skipped, longest))
    }
}

impl Process {
    /// Waits on the file's server, which may be stuck, and so not in the caller's thread.
    pub async fn mapping_of(&self, file: &Path) -> io::Result<Mapping> {
        let file = tokio::fs::metadata(file).await?;
        let device = format!("{:02x}:{:02x}", rustix::fs::major(file.dev()), rustix::fs::minor(file.dev()));
        let parse = |line: &str| {
            let hex = |text| usize::from_str_radix(text, 16).ok();
            let [range, _, offset, its_device, inode] = *line.split(' ').collect::<Vec<_>>().first_chunk()?;
            let (start, end) =
                range.split_once('-').filter(|_| its_device == device && inode.parse() == Ok(file.ino()))?;
            Some(Run { address: hex(start)?, length: hex(end)? - hex(start)?, offset: hex(offset)? as u64 })
        };
        let maps = tokio::fs::read(self.proc_file("maps")).await?;
        let parts: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(parse).collect();
        match parts.iter().map(|part| part.length as u64).sum::<u64>() {
            total if total == file.len() => Ok(Mapping { pid: self.pid.as_raw_pid(), parts }),
            total => Err(io::Error::other(format!("{total} of {} bytes are mapped", file.len()))),
        }
    }
}

impl Mapping {
    /// All that the process has ever written and still holds: those pages are no longer the file's.
    pub fn written(&self) -> io::Result<Vec<Run>> {
        self.runs(|flags| flags & (PRESENT | SWAPPED) != 0 && flags & FILE_BACKED == 0)
    }

    pub fn resident(&self) -> io::Result<Vec<Run>> {
        self.runs(|flags| flags & PRESENT != 0)
    }

    fn runs(&self, fits: impl Fn(u64) -> bool) -> io::Result<Vec<Run>> {
        let fits = |entry: &[u8; 8]| fits(u64::from_ne_bytes(*entry));
        let (pagemap, mut runs) = (File::open(format!("/proc/{}/pagemap", self.pid))?, Vec::new());
        let mut entries = vec![[0; 8]; PAGES_AT_ONCE];
        for window in self.parts.iter().flat_map(|part| part.cut(PAGES_AT_ONCE * PAGE)) {
            let (entries, mut skipped) = (&mut entries[..window.length / PAGE], 0);
            pagemap.read_exact_at(entries.as_flattened_mut(), (window.address / PAGE * 8) as u64)?;
            for alike in entries.chunk_by(|a, b| fits(a) == fits(b)) {
                if fits(&alike[0]) {
                    runs.extend(window.part(skipped, alike.len() * PAGE).cut(Run::LONGEST));
                }
                skipped += alike.len() * PAGE;
            }
        }
        Ok(runs)
    }

    /// Returns the part of `buffer` that it has filled. Unlike `/proc/PID/mem`, this copies only once.
    pub fn read<'a>(&self, run: Run, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
        let buffer = &mut buffer[..run.length];
        let own = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: run.length };
        let its =
            libc::iovec { iov_base: std::ptr::without_provenance_mut(run.address), iov_len: run.length };
        // SAFETY: the kernel writes only to `own`, which is `buffer`, and checks `its` against the other process.
        match usize::try_from(unsafe { libc::process_vm_readv(self.pid, &own, 1, &its, 1, 0) }) {
            Ok(length) if length == run.length => Ok(buffer),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
