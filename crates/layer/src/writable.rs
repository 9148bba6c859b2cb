//! A layer that still takes writes.

use std::fs::File;
use std::io::{self, IoSlice};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use rangemap::RangeSet;
use rustix::fs::FallocateFlags;
use tempfile::{NamedTempFile, TempPath};

use crate::extent::{Extent, ExtentMap};
use crate::journal::Journal;
use crate::{FileSource, Layer, PAGE, SECTOR, in_memory, lsmt};

const MIN_PREALLOCATION: u64 = 1 << 20;
const MAX_PREALLOCATION: u64 = 16 << 20;
/// A write over more pieces than this is slow.
const MAX_PIECES: usize = 32;

/// An LSMT file whose index is still in memory. Dropping it deletes the file.
///
/// Most rewrites happen in place, and the file never holds more than twice the size of the disk.
pub struct WritableLayer {
    file: NamedTempFile,
    extents: ExtentMap,
    data_end: u64,
    /// The end of the range that has been preallocated.
    preallocated: u64,
    journal: Option<Journal>,
    /// The ranges in which a write has covered many pieces.
    rewritten: RangeSet<u64>,
    /// How many of the bytes before `data_end` no extent uses any more.
    abandoned: u64,
}

impl WritableLayer {
    pub fn create(directory: &Path) -> io::Result<Self> {
        let file = NamedTempFile::with_prefix_in("draft-", directory)?;
        Ok(Self::of(file, ExtentMap::default(), lsmt::FRAME, None))
    }

    /// Opens or creates a layer that survives a crash of this process. Its journal is `path` plus `.journal`.
    pub fn open(path: &Path) -> io::Result<Self> {
        let open = |path: &Path| {
            let file =
                File::options().read(true).write(true).create(true).truncate(false).mode(0o600).open(path)?;
            io::Result::Ok(NamedTempFile::from_parts(file, TempPath::try_from_path(path)?))
        };
        let (journal, written) = Journal::open(open(&path.with_extension("journal"))?)?;
        let ends = written.iter().filter_map(|extent| Some(extent.stored_at? + extent.end - extent.start));
        let data_end = ends.max().unwrap_or(lsmt::FRAME);
        let mut extents = ExtentMap::default();
        written.into_iter().for_each(|extent| extents.insert(extent));
        Ok(Self::of(open(path)?, extents, data_end, Some(journal)))
    }

    fn of(file: NamedTempFile, extents: ExtentMap, data_end: u64, journal: Option<Journal>) -> Self {
        let used: u64 = extents.iter().filter(|it| it.stored_at.is_some()).map(|it| it.end - it.start).sum();
        let abandoned = (data_end - lsmt::FRAME).saturating_sub(used);
        Self { file, extents, data_end, preallocated: 0, journal, rewritten: RangeSet::new(), abandoned }
    }

    /// Makes a layer that only hides what the layers below it have in `ranges`. It is not sealed yet.
    pub fn of_zeros(directory: &Path, ranges: &[Range<u64>]) -> io::Result<Self> {
        let mut layer = Self::create(directory)?;
        for &Range { start, end } in ranges {
            if start >= end || !start.is_multiple_of(SECTOR) || !end.is_multiple_of(SECTOR) {
                return Err(io::Error::other("a layer takes whole sectors"));
            }
            layer.extents.insert(Extent { start, end, stored_at: None });
        }
        Ok(layer)
    }

    pub(crate) fn unsealed_bytes(&self) -> u64 {
        self.data_end - lsmt::FRAME
    }

    /// Writes whole sectors.
    pub fn write_at(&mut self, data: &[u8], offset: u64) -> io::Result<()> {
        self.write_scattered(&[(offset, data)])
    }

    /// Writes whole sectors at several offsets, which must not overlap. All new sectors take one system call.
    pub(crate) fn write_scattered(&mut self, pieces: &[(u64, &[u8])]) -> io::Result<()> {
        let mut new = Vec::new();
        for &(offset, data) in pieces {
            let end = offset + data.len() as u64;
            assert!(
                offset.is_multiple_of(SECTOR) && end.is_multiple_of(SECTOR),
                "a layer takes whole sectors"
            );
            if self.decide_to_relocate(offset..end) {
                new.push((offset, data));
                continue;
            }
            let mut written = offset;
            for extent in self.extents.lookup(offset, end) {
                let Some(stored_at) = extent.stored_at else { continue };
                new.push((written, &data[in_memory(written - offset)..extent.within(offset).start]));
                self.file.as_file().write_all_at(&data[extent.within(offset)], stored_at)?;
                written = extent.end;
            }
            new.push((written, &data[in_memory(written - offset)..]));
        }
        self.append(&new)
    }

    /// A write over many small pieces takes a system call for each. If that happens to a range again and again, it is
    /// worth storing the range anew in one piece, although the old pieces stay in the file.
    fn decide_to_relocate(&mut self, range: Range<u64>) -> bool {
        let stored =
            || self.extents.lookup(range.start, range.end).filter(|extent| extent.stored_at.is_some());
        if stored().nth(MAX_PIECES).is_none() {
            return false;
        }
        let abandoned = self.abandoned + stored().map(|extent| extent.end - extent.start).sum::<u64>();
        let is_worth_it = self.rewritten.gaps(&range).next().is_none()
            && self.abandoned + abandoned <= self.unsealed_bytes();
        self.rewritten.insert(range);
        if is_worth_it {
            self.abandoned = abandoned;
        }
        is_worth_it
    }

    /// Appends sectors to the file. A page of zeros gets an index entry and takes no space.
    fn append(&mut self, pieces: &[(u64, &[u8])]) -> io::Result<()> {
        let mut extents = Vec::new();
        let mut slices = Vec::new();
        let mut data_end = self.data_end;
        for &(offset, data) in pieces {
            for (run, zero) in page_runs(offset, data.len(), |page| is_zero(&data[page])) {
                let (start, end) = (offset + run.start as u64, offset + run.end as u64);
                let zeros = self.extents.lookup(start, end).filter(|old| old.stored_at.is_none());
                if !zero {
                    extents.push(Extent { start, end, stored_at: Some(data_end) });
                    slices.push(IoSlice::new(&data[run]));
                    data_end += end - start;
                // Recording the same zero entries again would grow the journal without bound.
                } else if zeros.map(|old| old.end - old.start).sum::<u64>() < end - start {
                    extents.push(Extent { start, end, stored_at: None });
                }
            }
        }
        self.preallocate(data_end - self.data_end);
        write_all_vectored_at(self.file.as_file(), &mut slices, self.data_end)?;
        self.journal.iter_mut().try_for_each(|journal| journal.add(&extents))?;
        self.data_end = data_end;
        extents.into_iter().for_each(|extent| self.extents.insert(extent));
        Ok(())
    }

    /// Allocates ahead, because in ext4 allocating blocks write by write costs as much as copying the data.
    fn preallocate(&mut self, coming: u64) {
        let ahead = (self.unsealed_bytes() / 8).min(MAX_PREALLOCATION);
        if self.data_end + coming > self.preallocated && ahead >= MIN_PREALLOCATION {
            // A failure does not matter here: the write itself reports a full disk.
            let _ = rustix::fs::fallocate(self.file.as_file(), FallocateFlags::empty(), self.data_end, ahead);
            self.preallocated = self.data_end + ahead;
        }
    }

    /// Fills the parts of `buffer` that this layer covers, and returns the ranges that it does not cover.
    pub(crate) fn read_own(&self, buffer: &mut [u8], offset: u64) -> io::Result<Vec<Range<usize>>> {
        let mut gaps = Vec::new();
        let mut filled = 0;
        for extent in self.extents.lookup(offset, offset + buffer.len() as u64) {
            let place = extent.within(offset);
            gaps.push(filled..place.start);
            filled = place.end;
            match extent.stored_at {
                Some(at) => self.file.as_file().read_exact_at(&mut buffer[place], at)?,
                None => buffer[place].fill(0),
            }
        }
        gaps.push(filled..buffer.len());
        Ok(gaps)
    }

    /// Completes the file at [`Self::path`] without copying any data.
    ///
    /// A later write corrupts the returned layer, so the caller must keep either `self` or the layer, not both.
    pub fn seal(&mut self, disk_size: u64) -> io::Result<Layer> {
        let file = self.file.as_file();
        let tail = lsmt::tail(self.extents.iter(), self.data_end, disk_size);
        file.write_all_at(&lsmt::header(disk_size), 0)?;
        file.write_all_at(&tail, self.data_end)?;
        file.set_len(self.data_end + tail.len() as u64)?;
        let file = Arc::new(FileSource::new(file.try_clone()?)?);
        self.preallocated = 0;
        Ok(Layer { file, extents: self.extents.iter().collect(), disk_size })
    }

    pub fn path(&self) -> &Path {
        self.file.path()
    }
}

fn write_all_vectored_at(file: &File, mut slices: &mut [IoSlice<'_>], mut offset: u64) -> io::Result<()> {
    while !slices.is_empty() {
        let written = rustix::io::retry_on_intr(|| rustix::io::pwritev(file, slices, offset))?;
        IoSlice::advance_slices(&mut slices, written);
        offset += written as u64;
    }
    Ok(())
}

fn is_zero(page: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    page == &ZEROS[..page.len()]
}

/// Splits `length` bytes at disk position `offset` into runs of pages for which `test` gives the same answer.
pub(crate) fn page_runs(
    offset: u64,
    length: usize,
    test: impl Fn(Range<usize>) -> bool,
) -> Vec<(Range<usize>, bool)> {
    let mut runs: Vec<(Range<usize>, bool)> = Vec::new();
    let mut start = 0;
    while start < length {
        let end = length.min(start + in_memory(PAGE - (offset + start as u64) % PAGE));
        let verdict = test(start..end);
        match runs.last_mut() {
            Some((run, last)) if *last == verdict => run.end = end,
            _ => runs.push((start..end, verdict)),
        }
        start = end;
    }
    runs
}
