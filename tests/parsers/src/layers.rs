//! LSMT, ZFile and the tar wrapper. After the first byte come eight for the layer's place on a drive, and the blob.

use std::io;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use aenv_layer::{Codec, Layer, Reach, SECTOR, Source, Stack, WritableLayer};
use tar::EntryType;

use crate::{MIB, index, memory, number, seed, tars};

const SECTOR_LENGTH: usize = 512;
/// What the layer below holds, in the drive's first sectors.
const BELOW: u8 = 0xBE;
const SECTORS_BELOW: u64 = 32;

/// A remote blob fetches the ranges that it is given, so they must lie within it.
struct Blob(Vec<u8>);

impl Blob {
    fn expect_within(&self, range: &Range<u64>) {
        assert!(range.start <= range.end && range.end <= self.size(), "{range:?} of {}", self.size());
    }
}

impl Source for Blob {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_within(reach, buffer, offset)
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        ranges.iter().for_each(|range| self.expect_within(range));
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.expect_within(&range);
        false
    }
}

pub fn check(input: &[u8]) -> bool {
    let Some((head, blob)) = input.split_at_checked(9) else { return false };
    match head[0] % 8 {
        1 => compresses(blob, Codec::Lz4),
        2 => compresses(blob, Codec::Zstd),
        _ => {}
    }
    let unwrap = || aenv_layer::unwrap(Arc::new(Blob(blob.to_vec())));
    let Ok(unwrapped) = memory::within(4096 + 8 * blob.len(), unwrap) else { return false };
    let file = unwrapped.file;
    file.prefetch(&[0..file.size() / 2, file.size() / 2..file.size()]);
    if file.size() > MIB as u64 {
        return false;
    }
    let whole = reads_alike_in_pieces(&*file);
    let limit = MIB / 8 + blob.len() + 4 * index(file.size());
    let layer = match memory::within(limit, || Layer::of(file)) {
        Ok(layer) => layer,
        Err(error) => {
            assert_eq!(error.kind(), io::ErrorKind::InvalidData, "{error}");
            return false;
        }
    };
    let Some(whole) = whole else { return false };
    let (entries, offset) = (entries(&whole), number(head, 1, 8) / SECTOR * SECTOR);
    reads_as(&layer, offset, &entries);
    if head[0] % 8 == 3 && entries.iter().map(|(sectors, _)| sectors.end - sectors.start).sum::<u64>() < 2048
    {
        reads_as(&Layer::open(sealed(|draft| aenv_layer::merge(&[layer], draft))).unwrap(), offset, &entries);
    }
    true
}

fn compresses(plain: &[u8], codec: Codec) {
    let unwrapped = aenv_layer::unwrap(Arc::new(compressed(plain, codec))).unwrap();
    assert!(unwrapped.has_checksums && reads_alike_in_pieces(&*unwrapped.file).unwrap() == plain);
}

fn reads_alike_in_pieces(file: &dyn Source) -> Option<Vec<u8>> {
    let (size, whole) = (file.size(), file.read_range(0, file.size()).ok());
    let cuts = [0, size / 7, size / 7, size / 2, size, size];
    let pieces: Option<Vec<_>> =
        cuts.windows(2).map(|cut| file.read_range(cut[0], cut[1] - cut[0]).ok()).collect();
    assert!(pieces.map(|pieces| pieces.concat()) == whole);
    assert!(file.read_at(&mut [0], size).is_err());
    whole
}

/// Sectors of the disk, and their bytes unless they are zeros.
type Entry<'a> = (Range<u64>, Option<&'a [u8]>);

/// A second reading of the index of a file that was accepted.
fn entries(file: &[u8]) -> Vec<Entry<'_>> {
    let [at, count] = [32, 40].map(|field| index(number(file, file.len() - 4096 + field, 8)));
    let entry = |entry: &[u8]| {
        let (first, second) = (number(entry, 0, 8), number(entry, 8, 8));
        let (start, length) = (first % (1 << 50), first >> 50);
        let bytes = || &file[4096..at][index(second % (1 << 55) * SECTOR) - 4096..][..index(length * SECTOR)];
        (length > 0 && start != (1 << 50) - 1)
            .then(|| (start..start + length, (second >> 55 & 1 == 0).then(bytes)))
    };
    file[at..][..16 * count].chunks(16).filter_map(entry).collect()
}

/// Reads across both ends of each entry, with `layer` at `offset` over another.
fn reads_as(layer: &Layer, offset: u64, entries: &[Entry]) {
    static LOWER: LazyLock<Stack> = LazyLock::new(|| {
        let file = sealed(|draft| draft.write_at(&vec![BELOW; index(SECTORS_BELOW * SECTOR)], 0));
        Stack::default().with(&Layer::open(file).unwrap(), 0)
    });
    let (stack, shift) = (LOWER.with(layer, offset), offset / SECTOR);
    let expected = |sector: u64| {
        let own = sector.checked_sub(shift).unwrap_or(u64::MAX);
        match entries.iter().find(|(sectors, _)| sectors.contains(&own)) {
            Some((sectors, Some(bytes))) => {
                bytes[index((own - sectors.start) * SECTOR)..][..SECTOR_LENGTH].to_vec()
            }
            None if sector < SECTORS_BELOW => vec![BELOW; SECTOR_LENGTH],
            _ => vec![0; SECTOR_LENGTH],
        }
    };
    for edge in entries.iter().take(32).flat_map(|(sectors, _)| [sectors.start, sectors.end]) {
        let first = (shift + edge).saturating_sub(1).min(u64::MAX / SECTOR - 2);
        let mut read = [1; 2 * SECTOR_LENGTH];
        stack.read_at(&mut read, first * SECTOR).unwrap();
        assert!(read[..] == [expected(first), expected(first + 1)].concat(), "sector {first}");
    }
}

fn sealed(write: impl FnOnce(&mut WritableLayer) -> io::Result<()>) -> Vec<u8> {
    let mut draft = WritableLayer::create(&std::env::temp_dir()).unwrap();
    write(&mut draft).and_then(|()| draft.seal(1 << 20)).unwrap();
    std::fs::read(draft.path()).unwrap()
}

fn compressed(plain: &[u8], codec: Codec) -> Vec<u8> {
    let mut blob = Vec::new();
    aenv_layer::compress(&plain.to_vec(), codec, &mut blob).unwrap();
    blob
}

/// A ZFile with small blocks and no checksums, as overlaybd may write, so that changes reach what lies behind them.
fn unchecked(plain: &[u8], codec: Codec) -> Vec<u8> {
    let compress = |block| match codec {
        Codec::Lz4 => lz4_flex::block::compress(block),
        Codec::Zstd => zstd::bulk::compress(block, 1).unwrap(),
    };
    let blocks: Vec<_> = plain.chunks(4096).map(compress).collect();
    let table = blocks.iter().flat_map(|block| u32::try_from(block.len()).unwrap().to_le_bytes());
    let mut header = compressed(&[], codec)[..32].to_vec();
    let (is_complete, codec) = (0b1111, (codec as usize) << 32);
    let fields = [is_complete, 512 + blocks.concat().len(), blocks.len(), plain.len(), 0, codec | 4096];
    header.extend(fields.into_iter().flat_map(|field| (field as u64).to_le_bytes()));
    header.resize(512, 0);
    header.into_iter().chain(blocks.concat()).chain(table).collect()
}

pub fn seeds() -> Vec<Vec<u8>> {
    let mut bare = sealed(|draft| {
        draft.write_at(&[[1; 512], [2; 512]].concat(), 4096)?;
        draft.write_at(&[0; 4096], 8192)?;
        draft.write_at(&[3; 512], 512)
    });
    let padded = bare.clone();
    // Without the index's padding, more changes land on a field.
    let trailer = bare.len() - 4096;
    bare[trailer + 40..][..8].copy_from_slice(&4u64.to_le_bytes());
    bare.drain(trailer - 4096 + 4 * 16..trailer);
    let wrapped = |blob: &[u8], has_pax: bool| {
        let mut tar = tar::Builder::new(Vec::new());
        if has_pax {
            tar.append_pax_extensions([("size", blob.len().to_string().as_bytes())]).unwrap();
        }
        tars::add(&mut tar, EntryType::Regular, "overlaybd.commit", 0o644, blob);
        tar.into_inner().unwrap()
    };
    let blobs = [
        compressed(&padded, Codec::Lz4),
        compressed(&padded, Codec::Zstd),
        unchecked(&bare, Codec::Zstd),
        bare.clone(),
        unchecked(&bare, Codec::Lz4),
        wrapped(&unchecked(&bare, Codec::Lz4), true),
        wrapped(&compressed(&bare, Codec::Lz4), false),
    ];
    let placed = |mode: u8, blob: Vec<u8>| [&(u64::from(mode % 3) << 12).to_le_bytes()[..], &blob].concat();
    (0..).zip(blobs).map(|(mode, blob)| seed(mode, placed(mode, blob))).collect()
}
