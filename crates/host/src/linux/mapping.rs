//! The pages that a process has read and written through a private mapping of a file.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use memmap2::{MmapMut, MmapOptions};
use serde::{Deserialize, Serialize};

use super::process::Process;

const PAGE: usize = 4096;
const PAGES_AT_ONCE: usize = 8192;
/// The kernel's `IOV_MAX`.
const RUNS_AT_ONCE: usize = 1024;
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

/// Parts of a file, with their content.
pub struct Pages {
    pub ranges: Vec<Range<u64>>,
    /// The bytes of all ranges, end to end. They are not on the heap, which would not give that much back to the host.
    pub bytes: MmapMut,
}

impl Pages {
    pub fn zeroed(ranges: Vec<Range<u64>>) -> io::Result<Self> {
        let length: u64 = ranges.iter().map(|range| range.end - range.start).sum();
        let bytes =
            MmapOptions::new().len(length.try_into().map_err(io::Error::other)?).populate().map_anon()?;
        Ok(Self { ranges, bytes })
    }
}

impl Run {
    /// Short enough to stay in a CPU's cache, and long enough that two copying threads seldom contend for a lock.
    pub const LONGEST: usize = 256 * PAGE;

    fn part(self, skipped: usize, length: usize) -> Self {
        let length = length.min(self.length - skipped);
        Self { address: self.address + skipped, length, offset: self.offset + skipped as u64 }
    }

    /// The part that maps `range` of the file, if any does.
    fn clip(self, range: &Range<u64>) -> Option<Self> {
        let start = range.start.max(self.offset);
        let length =
            range.end.min(self.offset + self.length as u64).checked_sub(start).filter(|it| *it > 0)?;
        Some(self.part((start - self.offset).try_into().ok()?, length.try_into().ok()?))
    }

    fn iovec(self) -> libc::iovec {
        libc::iovec { iov_base: std::ptr::without_provenance_mut(self.address), iov_len: self.length }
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
        let mut parts: Vec<_> = String::from_utf8_lossy(&maps).lines().filter_map(parse).collect();
        parts.sort_by_key(|part| part.offset);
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
        let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: run.length };
        // SAFETY: the kernel writes only to `local`, which is `buffer`, and checks the other address itself.
        let copied = unsafe { libc::process_vm_readv(self.pid, &local, 1, &run.iovec(), 1, 0) };
        check_copied(copied, run.length).map(|()| &*buffer)
    }

    /// Gives the process its own copies of `pages`. The file and its other mappings stay as they are.
    pub fn write(&self, Pages { ranges, bytes }: &Pages) -> io::Result<()> {
        let runs = ranges.iter().flat_map(|range| self.parts.iter().filter_map(|part| part.clip(range)));
        let remote: Vec<_> = runs.map(Run::iovec).collect();
        let length_of = |runs: &[libc::iovec]| runs.iter().map(|run| run.iov_len).sum::<usize>();
        if length_of(&remote) != bytes.len() {
            return Err(io::Error::other("the pages do not fit the mapping"));
        }
        let mut rest = &bytes[..];
        for batch in remote.chunks(RUNS_AT_ONCE) {
            let own;
            (own, rest) = rest.split_at(length_of(batch));
            let local = libc::iovec { iov_base: own.as_ptr().cast_mut().cast(), iov_len: own.len() };
            // SAFETY: the kernel only reads `local` and `batch`, and checks the other process's addresses itself.
            let copied =
                unsafe { libc::process_vm_writev(self.pid, &local, 1, batch.as_ptr(), batch.len() as _, 0) };
            check_copied(copied, own.len())?;
        }
        Ok(())
    }
}

fn check_copied(returned: isize, wanted: usize) -> io::Result<()> {
    match usize::try_from(returned) {
        Ok(length) if length == wanted => Ok(()),
        Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
        Err(_) => Err(io::Error::last_os_error()),
    }
}
