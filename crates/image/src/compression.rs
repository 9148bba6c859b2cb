//! Compression is detected by its magic number, because media types and file names are often wrong.

use std::io::{self, BufReader, Cursor, Read};

const GZIP: &[u8] = &[0x1F, 0x8B];
const ZSTD: &[u8] = &[0x28, 0xB5, 0x2F, 0xFD];

pub(crate) fn is_compressed(start: &[u8]) -> bool {
    start.starts_with(GZIP) || is_zstd(start)
}

fn is_zstd(start: &[u8]) -> bool {
    let is_skippable_frame = matches!(start, [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..]);
    start.starts_with(ZSTD) || is_skippable_frame
}

pub(crate) fn first_bytes(input: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut start = Vec::new();
    input.take(4).read_to_end(&mut start)?;
    Ok(start)
}

/// Undoes gzip or zstd, and passes anything else through.
pub fn decompress<'a>(mut input: impl Read + 'a) -> io::Result<Box<dyn Read + 'a>> {
    let start = first_bytes(&mut input)?;
    let whole = BufReader::with_capacity(256 << 10, Cursor::new(start.clone()).chain(input));
    Ok(if start.starts_with(GZIP) {
        Box::new(BufReader::with_capacity(256 << 10, flate2::bufread::MultiGzDecoder::new(whole)))
    } else if is_zstd(&start) {
        Box::new(BufReader::with_capacity(256 << 10, zstd::Decoder::with_buffer(whole)?))
    } else {
        Box::new(whole)
    })
}
