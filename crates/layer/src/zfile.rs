//! ZFile: compression in independent blocks, so that any range can be read without the rest.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use crate::source::check_range;
use crate::{Reach, Source, damaged, field, in_memory, put, trying_again};

const MAGIC: &[u8; 24] = b"ZFile\x00\x01\x00tuji.yyf@Alibaba";
/// The size of the header, and of the trailer.
const FRAME: u64 = 512;
/// The largest block that overlaybd can always read back.
const BLOCK: u32 = 32 << 10;
const BLOCK_SEED: u32 = 100_007;
/// How many decoded blocks are kept. A capture reads page by page in two threads, and adjacent pages share a block.
const MAX_RECENT: usize = 2;

const IS_HEADER: u64 = 1 << 0;
const IS_DATA_FILE: u64 = 1 << 1;
const IS_SEALED: u64 = 1 << 2;
const HEADER_IS_COMPLETE: u64 = 1 << 3;
const HAS_CHECKSUMS: u64 = 1 << 4;

#[derive(Clone, Copy, Debug)]
pub enum Codec {
    Lz4 = 1,
    Zstd = 2,
}

/// CRC-32C without its usual initial and final inversions.
fn checksum(seed: u32, bytes: &[u8]) -> u32 {
    !crc32c::crc32c_append(!seed, bytes)
}

/// Writes `plain` to `out` as a ZFile.
pub fn compress(plain: &dyn Source, codec: Codec, mut out: impl Write) -> io::Result<()> {
    out.write_all(&frame(IS_HEADER, codec, 0, &[], 0))?;
    let mut table = Vec::new();
    let mut table_at = FRAME;
    for start in (0..plain.size()).step_by(BLOCK as usize) {
        let block = plain.read_range(start, u64::from(BLOCK).min(plain.size() - start))?;
        let mut stored = match codec {
            Codec::Lz4 => lz4_flex::block::compress(&block),
            Codec::Zstd => zstd::bulk::compress(&block, 3)?,
        };
        stored.extend(checksum(BLOCK_SEED, &stored).to_le_bytes());
        out.write_all(&stored)?;
        table.extend(u32::try_from(stored.len()).map_err(io::Error::other)?.to_le_bytes());
        table_at += stored.len() as u64;
    }
    out.write_all(&table)?;
    out.write_all(&frame(IS_SEALED, codec, table_at, &table, plain.size()))?;
    out.flush()
}

fn frame(flags: u64, codec: Codec, table_at: u64, table: &[u8], plain_size: u64) -> Vec<u8> {
    let mut bytes = vec![0; in_memory(FRAME)];
    put(&mut bytes, 0, MAGIC);
    put(&mut bytes, 24, &96u32.to_le_bytes());
    put(&mut bytes, 32, &(flags | IS_DATA_FILE | HAS_CHECKSUMS).to_le_bytes());
    put(&mut bytes, 40, &table_at.to_le_bytes());
    put(&mut bytes, 48, &(table.len() as u64 / 4).to_le_bytes());
    put(&mut bytes, 56, &plain_size.to_le_bytes());
    put(&mut bytes, 64, &checksum(0, table).to_le_bytes());
    put(&mut bytes, 72, &BLOCK.to_le_bytes());
    bytes[76] = codec as u8;
    bytes[88] = 1;
    let own = checksum(0, &bytes);
    put(&mut bytes, 28, &own.to_le_bytes());
    bytes
}

pub fn is_compressed(blob: &dyn Source) -> io::Result<bool> {
    Ok(blob.size() >= FRAME && blob.read_range(0, FRAME)?.starts_with(MAGIC))
}

/// What is inside a blob of the form tar(ZFile(…)), where both wrappers are optional.
pub struct Unwrapped {
    pub file: Arc<dyn Source>,
    /// Whether every read is checked.
    pub has_checksums: bool,
}

pub fn unwrap(blob: Arc<dyn Source>) -> io::Result<Unwrapped> {
    let blob = crate::wrapper::unwrap(blob)?;
    if !is_compressed(&*blob)? {
        return Ok(Unwrapped { file: blob, has_checksums: false });
    }
    let file = ZFile::open(blob)?;
    Ok(Unwrapped { has_checksums: file.blocks_have_checksums, file: Arc::new(file) })
}

struct ZFile {
    blob: Arc<dyn Source>,
    codec: Codec,
    block_size: u64,
    blocks_have_checksums: bool,
    /// Block `i` is stored at `bounds[i]..bounds[i + 1]`.
    bounds: Vec<u64>,
    size: u64,
    /// The latest blocks that were decoded for a partial read, each with its number.
    recent: Mutex<VecDeque<(usize, Vec<u8>)>>,
}

impl ZFile {
    fn open(blob: Arc<dyn Source>) -> io::Result<Self> {
        let (mut frame, mut flags) = read_frame(&*blob, 0)?;
        if flags & HEADER_IS_COMPLETE == 0 {
            (frame, flags) = read_frame(&*blob, blob.size() - FRAME)?;
        }
        let [table_at, blocks, size] = [40, 48, 56].map(|at| u64::from_le_bytes(field(&frame, at)));
        let [table_checksum, block_size, dictionary] =
            [64, 72, 84].map(|at| u32::from_le_bytes(field(&frame, at)));
        let block_size = u64::from(block_size);
        if !block_size.is_power_of_two() || block_size > 64 << 10 || blocks != size.div_ceil(block_size) {
            return Err(damaged("its ZFile sizes disagree"));
        }
        let codec = match frame[76] {
            1 => Codec::Lz4,
            2 => Codec::Zstd,
            other => return Err(damaged(format!("ZFile codec {other} is unknown"))),
        };
        let table = blob.read_range(table_at, blocks.saturating_mul(4))?;
        if flags & HAS_CHECKSUMS != 0 && checksum(0, &table) != table_checksum {
            return Err(damaged("its ZFile table fails its checksum"));
        }
        let mut bounds = vec![FRAME + u64::from(dictionary)];
        for (block, entry) in table.chunks_exact(4).enumerate() {
            let length = u64::from(u32::from_le_bytes(field(entry, 0)));
            if length > 2 * block_size + 64 {
                return Err(damaged(format!("ZFile block {block} is impossibly long")));
            }
            bounds.push(bounds[block] + length);
        }
        check_range(blob.size(), 0, bounds[bounds.len() - 1])?;
        let blocks_have_checksums = frame[88] == 1;
        Ok(Self { blob, codec, block_size, blocks_have_checksums, bounds, size, recent: Mutex::default() })
    }

    fn decode(&self, block: usize, mut stored: &[u8], plain: &mut [u8]) -> io::Result<()> {
        if self.blocks_have_checksums {
            stored = match stored.split_last_chunk() {
                Some((data, sum)) if checksum(BLOCK_SEED, data) == u32::from_le_bytes(*sum) => data,
                _ => return Err(damaged(format!("ZFile block {block} fails its checksum"))),
            };
        }
        let length = match self.codec {
            Codec::Lz4 => lz4_flex::block::decompress_into(stored, plain).ok(),
            Codec::Zstd => zstd::bulk::decompress_to_buffer(stored, plain).ok(),
        };
        if length != Some(plain.len()) {
            return Err(damaged(format!("ZFile block {block} does not decode")));
        }
        Ok(())
    }

    fn recent(&self) -> std::sync::MutexGuard<'_, VecDeque<(usize, Vec<u8>)>> {
        self.recent.lock().expect("no holder panics")
    }

    fn blocks(&self, range: Range<u64>) -> Range<usize> {
        in_memory(range.start / self.block_size)..in_memory(range.end.div_ceil(self.block_size))
    }

    fn stored(&self, range: Range<u64>) -> Range<u64> {
        let blocks = self.blocks(range);
        self.bounds[blocks.start]..self.bounds[blocks.end]
    }

    fn read_once(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        let blocks = self.blocks(offset..end);
        if let Some((_, whole)) = self.recent().iter().find(|(block, _)| blocks == (*block..block + 1)) {
            buffer.copy_from_slice(&whole[in_memory(offset % self.block_size)..][..buffer.len()]);
            return Ok(());
        }
        let Range { start: origin, end: stored_end } = self.stored(offset..end);
        let mut all_stored = vec![0; in_memory(stored_end - origin)];
        self.blob.read_within(reach, &mut all_stored, origin)?;
        for block in blocks {
            let stored = &all_stored
                [in_memory(self.bounds[block] - origin)..in_memory(self.bounds[block + 1] - origin)];
            let block_start = block as u64 * self.block_size;
            let block_end = self.size.min(block_start + self.block_size);
            let (from, to) = (offset.max(block_start), end.min(block_end));
            let wanted = &mut buffer[in_memory(from - offset)..in_memory(to - offset)];
            if (from, to) == (block_start, block_end) {
                self.decode(block, stored, wanted)?;
            } else {
                let mut whole = vec![0; in_memory(block_end - block_start)];
                self.decode(block, stored, &mut whole)?;
                wanted.copy_from_slice(&whole[in_memory(from - block_start)..][..wanted.len()]);
                let mut recent = self.recent();
                recent.truncate(MAX_RECENT - 1);
                recent.push_front((block, whole));
            }
        }
        Ok(())
    }
}

fn read_frame(blob: &dyn Source, at: u64) -> io::Result<(Vec<u8>, u64)> {
    let mut frame = blob.read_range(at, FRAME)?;
    let stated = u32::from_le_bytes(field(&frame, 28));
    let flags = u64::from_le_bytes(field(&frame, 32));
    put(&mut frame, 28, &[0; 4]);
    if !frame.starts_with(MAGIC) || (flags & HAS_CHECKSUMS != 0 && checksum(0, &frame) != stated) {
        return Err(damaged("its ZFile header or trailer is missing or fails its checksum"));
    }
    Ok((frame, flags))
}

impl Source for ZFile {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        check_range(self.size, offset, buffer.len() as u64)?;
        let stored = self.stored(offset..offset + buffer.len() as u64);
        trying_again(
            || reach == Reach::Remote && self.blob.distrust(stored.clone()),
            || self.read_once(reach, buffer, offset),
        )
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        let within = ranges.iter().filter(|range| range.start < self.size);
        let stored = within.map(|range| self.stored(range.start..range.end.min(self.size)));
        self.blob.prefetch(&stored.collect::<Vec<_>>());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_checksum_is_overlaybds() {
        assert_eq!(checksum(0, b"123456789"), 0x58E3_FA20);
        assert_eq!(checksum(BLOCK_SEED, b"123456789"), 0x3C9B_D4E0);
    }

    #[test]
    fn blocks_past_the_end_are_refused_on_opening() {
        // Through a block's length, and through the dictionary's.
        for (length, dictionary) in [(4000u32, 0u32), (1, u32::MAX)] {
            let table = length.to_le_bytes();
            let mut header = frame(0, Codec::Lz4, FRAME, &table, 1);
            put(&mut header, 32, &HEADER_IS_COMPLETE.to_le_bytes());
            put(&mut header, 84, &dictionary.to_le_bytes());
            let error = unwrap(Arc::new([&header[..], &table].concat())).err().unwrap();
            assert!(error.to_string().contains("past its end"), "{error}");
        }
    }
}
