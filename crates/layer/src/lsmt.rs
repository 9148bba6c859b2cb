//! LSMT, the innermost format: header, data, index, trailer.

use std::io;

use crate::extent::Extent;
use crate::{SECTOR, Source, damaged, field, put};

/// The size of the header, and of the trailer.
pub(crate) const FRAME: u64 = 4096;

const MAGIC: &[u8; 24] =
    b"LSMT\x00\x01\x02\x00\x65\x7E\x63\xD2\x94\x44\x08\x4C\xA2\xD2\xC8\xEC\x4F\xCF\xAE\x8A";
const NIL_UUID: &[u8; 36] = b"00000000-0000-0000-0000-000000000000";
const VERSION: u8 = 1;

const IS_HEADER: u32 = 1 << 0;
const IS_DATA_FILE: u32 = 1 << 1;
const IS_SEALED: u32 = 1 << 2;

const ENTRY: usize = 16;
const DISK_SECTOR_MASK: u64 = (1 << 50) - 1;
const FILE_SECTOR_MASK: u64 = (1 << 55) - 1;
const READS_AS_ZERO: u64 = 1 << 55;
/// The longest run of whole pages that an entry's 14-bit sector count can describe.
const MAX_ENTRY: u64 = 16376 * SECTOR;

pub(crate) fn header(disk_size: u64) -> Vec<u8> {
    frame(IS_HEADER, 0, 0, disk_size)
}

/// The index and the trailer of a file whose data ends at `index_at`.
pub(crate) fn tail(extents: impl Iterator<Item = Extent>, index_at: u64, disk_size: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut push =
        |first: u64, second: u64| bytes.extend([first, second].into_iter().flat_map(u64::to_le_bytes));
    let mut count = 0;
    for extent in extents {
        for start in (extent.start..extent.end).step_by(crate::in_memory(MAX_ENTRY)) {
            let part = extent.clip(start, start + MAX_ENTRY);
            // overlaybd checks the position of a zero entry too, so it points at the first data sector.
            let position = part.stored_at.map_or(READS_AS_ZERO | (FRAME / SECTOR), |at| at / SECTOR);
            push((part.start / SECTOR) | ((part.end - part.start) / SECTOR) << 50, position);
            count += 1;
        }
    }
    let padded = u64::next_multiple_of(count, FRAME / ENTRY as u64);
    (count..padded).for_each(|_| push(DISK_SECTOR_MASK, 0));
    bytes.extend(frame(0, index_at, padded, disk_size));
    bytes
}

fn frame(flags: u32, index_at: u64, entries: u64, disk_size: u64) -> Vec<u8> {
    let mut bytes = vec![0; crate::in_memory(FRAME)];
    put(&mut bytes, 0, MAGIC);
    put(&mut bytes, 24, &390u32.to_le_bytes());
    put(&mut bytes, 28, &(flags | IS_DATA_FILE | IS_SEALED).to_le_bytes());
    put(&mut bytes, 32, &index_at.to_le_bytes());
    put(&mut bytes, 40, &entries.to_le_bytes());
    put(&mut bytes, 48, &disk_size.to_le_bytes());
    put(&mut bytes, 56, NIL_UUID);
    put(&mut bytes, 93, NIL_UUID);
    put(&mut bytes, 132, &[VERSION, 1]);
    bytes
}

/// Reads and checks a sealed file's index. Returns it with the disk's size.
pub(crate) fn read_index(file: &dyn Source) -> io::Result<(Vec<Extent>, u64)> {
    if file.size() < 2 * FRAME || !file.read_range(0, FRAME)?.starts_with(MAGIC) {
        return Err(damaged("it has no LSMT header"));
    }
    let trailer = file.read_range(file.size() - FRAME, FRAME)?;
    let flags = u32::from_le_bytes(field(&trailer, 28));
    if !trailer.starts_with(MAGIC) || flags & (IS_HEADER | IS_SEALED) != IS_SEALED {
        return Err(damaged("it has no LSMT trailer, so it is cut short or was never sealed"));
    }
    if trailer[132] > VERSION {
        return Err(damaged(format!("LSMT version {} is newer than this program reads", trailer[132])));
    }
    let [index_at, entries, disk_size] = [32, 40, 48].map(|at| u64::from_le_bytes(field(&trailer, at)));
    let index = file.read_range(index_at, entries.saturating_mul(ENTRY as u64))?;

    let mut extents: Vec<Extent> = Vec::with_capacity(index.len() / ENTRY);
    for entry in index.chunks_exact(ENTRY) {
        let [first, second] = [0, 8].map(|at| u64::from_le_bytes(field(entry, at)));
        let (sector, length) = (first & DISK_SECTOR_MASK, (first >> 50) * SECTOR);
        if sector == DISK_SECTOR_MASK || length == 0 {
            continue;
        }
        let start = sector * SECTOR;
        let stored_at = (second & READS_AS_ZERO == 0).then(|| (second & FILE_SECTOR_MASK) * SECTOR);
        if extents.last().is_some_and(|last| last.end > start) {
            return Err(damaged(format!("its index is out of order at sector {sector}")));
        }
        if stored_at.is_some_and(|at| at < FRAME || at.saturating_add(length) > index_at) {
            return Err(damaged(format!("its index points outside its data at sector {sector}")));
        }
        extents.push(Extent { start, end: start + length, stored_at });
    }
    Ok((extents, disk_size))
}
