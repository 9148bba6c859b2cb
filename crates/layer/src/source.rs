//! Where a layer's bytes come from.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use backon::BlockingRetryable;

use crate::damaged;

const MAX_RANGE: u64 = 1 << 30;
/// How often bytes that fail their checksum are fetched again.
const REFETCHES: u32 = 6;

/// Whether a read may use the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Reach {
    /// Only this host's memory and disks, so the read never waits long. If it fails, a remote read may succeed.
    Local,
    Remote,
}

/// Immutable bytes, readable at any offset.
pub trait Source: Send + Sync {
    fn size(&self) -> u64;

    /// Fills `buffer`, or fails.
    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.read_within(Reach::Remote, buffer, offset)
    }

    /// Fetches these ranges ahead of time, if the source is remote.
    fn prefetch(&self, _ranges: &[Range<u64>]) {}

    /// Drops any cached copy of a range that was corrupt. Returns whether reading it again may give other bytes.
    fn distrust(&self, _range: Range<u64>) -> bool {
        false
    }

    /// Reads a range whose bounds came from the data itself, checking them before it allocates.
    fn read_range(&self, offset: u64, length: u64) -> io::Result<Vec<u8>> {
        check_range(self.size(), offset, length)?;
        if length > MAX_RANGE {
            return Err(damaged(format!("an index of {length} bytes is over the limit of 1 GiB")));
        }
        let mut bytes = vec![0; usize::try_from(length).map_err(damaged)?];
        self.read_at(&mut bytes, offset)?;
        Ok(bytes)
    }
}

/// Retries `read` while it finds corrupt data and `may_differ` says that the corruption may be in transit.
pub fn trying_again<T>(may_differ: impl Fn() -> bool, read: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    let pauses = (0..REFETCHES).map(|refetches| Duration::from_millis(10 << refetches));
    read.retry(pauses).when(|error| error.kind() == io::ErrorKind::InvalidData && may_differ()).call()
}

pub(crate) fn check_range(size: u64, offset: u64, length: u64) -> io::Result<()> {
    match offset.checked_add(length) {
        Some(end) if end <= size => Ok(()),
        _ => Err(damaged(format!("{length} bytes at {offset} lie past its end, {size}"))),
    }
}

pub struct FileSource {
    file: File,
    size: u64,
}

impl FileSource {
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::new(File::open(path)?)
    }

    pub fn new(file: File) -> io::Result<Self> {
        Ok(Self { size: file.metadata()?.len(), file })
    }
}

impl Source for FileSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_within(&self, _: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.file.read_exact_at(buffer, offset)
    }
}

impl Source for Vec<u8> {
    fn size(&self) -> u64 {
        self.len() as u64
    }

    fn read_within(&self, _: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size(), offset, buffer.len() as u64)?;
        buffer.copy_from_slice(&self[crate::in_memory(offset)..][..buffer.len()]);
        Ok(())
    }
}

/// A part of another source.
pub(crate) struct Window {
    whole: Arc<dyn Source>,
    start: u64,
    size: u64,
}

impl Window {
    pub(crate) fn new(whole: Arc<dyn Source>, start: u64, size: u64) -> io::Result<Self> {
        check_range(whole.size(), start, size)?;
        Ok(Self { whole, start, size })
    }
}

impl Source for Window {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, buffer.len() as u64)?;
        self.whole.read_within(reach, buffer, self.start + offset)
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        let shifted = ranges.iter().map(|range| self.start + range.start..self.start + range.end);
        self.whole.prefetch(&shifted.collect::<Vec<_>>());
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.whole.distrust(self.start + range.start..self.start + range.end)
    }
}
