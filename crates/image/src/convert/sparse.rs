//! The maps of sparse tar entries, in GNU's own form and in its three versions for PAX.

use tar::{GnuExtSparseHeader, GnuHeader, GnuSparseHeader};

use crate::error::{Error, Result};

const BLOCK: usize = 512;
const MAX_EXTENTS: usize = 1 << 16;

/// A part of a sparse file that holds data. The rest is zeros.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub(crate) offset: u64,
    pub(crate) length: u64,
}

/// Reads the map in a GNU header, and in the blocks that follow it.
pub(super) fn gnu_map(header: &GnuHeader, mut read: impl FnMut(&mut [u8]) -> Result<()>) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut add = |entries: &[GnuSparseHeader]| {
        for entry in entries.iter().filter(|entry| !entry.is_empty()) {
            numbers
                .extend([entry.offset().map_err(Error::damaged)?, entry.length().map_err(Error::damaged)?]);
        }
        check_count(numbers.len() / 2)
    };
    add(&header.sparse)?;
    let mut has_more = header.is_extended();
    while has_more {
        let mut block = GnuExtSparseHeader::new();
        read(block.as_mut_bytes())?;
        add(block.sparse())?;
        has_more = block.is_extended();
    }
    Ok(numbers)
}

/// Reads the map of version 1.0, which starts the entry's content: a count and then the pairs, a number on each line.
pub(super) fn inline_map(mut read: impl FnMut(&mut [u8]) -> Result<()>) -> Result<Vec<u64>> {
    let mut numbers = Vec::new();
    let mut number = 0u64;
    loop {
        let mut block = [0; BLOCK];
        read(&mut block)?;
        for byte in block {
            if byte != b'\n' {
                let digit = char::from(byte).to_digit(10).ok_or_else(malformed)?;
                number = number
                    .checked_mul(10)
                    .and_then(|it| it.checked_add(digit.into()))
                    .ok_or_else(malformed)?;
                continue;
            }
            numbers.push(std::mem::take(&mut number));
            let count = numbers[0].try_into().unwrap_or(usize::MAX);
            check_count(count)?;
            if numbers.len() > 2 * count {
                return Ok(numbers.split_off(1));
            }
        }
    }
}

/// Parses the map of version 0, which is a list with commas.
pub(super) fn listed_map(text: &[u8]) -> Result<Vec<u64>> {
    let text = str::from_utf8(text).map_err(|_| malformed())?;
    text.split_terminator(',').map(|number| number.parse().map_err(|_| malformed())).collect()
}

/// Checks that the pairs of offsets and lengths are in order within `size` bytes, and add up to `stored`.
pub(super) fn extents(numbers: &[u64], size: u64, stored: u64) -> Result<Vec<Extent>> {
    let (pairs, []) = numbers.as_chunks() else { return Err(malformed()) };
    let mut extents = Vec::new();
    let mut end = 0;
    for &[offset, length] in pairs.iter().filter(|[_, length]| *length > 0) {
        // Every tar makes holes of whole blocks.
        if offset < end || !offset.is_multiple_of(BLOCK as u64) {
            return Err(malformed());
        }
        end = offset.checked_add(length).filter(|end| *end <= size).ok_or_else(malformed)?;
        extents.push(Extent { offset, length });
    }
    if extents.iter().map(|extent| extent.length).sum::<u64>() == stored {
        Ok(extents)
    } else {
        Err(malformed())
    }
}

fn check_count(count: usize) -> Result<()> {
    if count <= MAX_EXTENTS {
        return Ok(());
    }
    Err(Error::OverLimit(format!(
        "a sparse file is over the limit of {MAX_EXTENTS} holes: make the layer without --sparse"
    )))
}

fn malformed() -> Error {
    Error::damaged("a sparse tar entry has a malformed map")
}
