//! Tars, for the families that read them.

use std::io::{Read, Write};

use tar::{Builder, EntryType, Header};

/// Adds an entry without `tar`'s own checks. `text` is its content, or a link's target.
pub(crate) fn add(tar: &mut Builder<Vec<u8>>, kind: EntryType, path: &str, mode: u32, text: &[u8]) {
    let (target, content) =
        if kind.is_symlink() || kind.is_hard_link() { (text, &[][..]) } else { (&[][..], text) };
    let mut header = Header::new_gnu();
    header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
    header.as_old_mut().linkname[..target.len()].copy_from_slice(target);
    header.set_entry_type(kind);
    header.set_mode(mode);
    header.set_size(content.len() as u64);
    header.set_device_major(1).and(header.set_device_minor(3)).unwrap();
    header.set_cksum();
    tar.append(&header, content).unwrap();
}

pub(crate) fn of(entries: &[(EntryType, &str, &str)]) -> Vec<u8> {
    let mut tar = Builder::new(Vec::new());
    entries.iter().for_each(|(kind, path, text)| add(&mut tar, *kind, path, 0o6755, text.as_bytes()));
    tar.into_inner().unwrap()
}

/// The content of a PAX header.
pub(crate) fn pax(records: &[&str]) -> String {
    records.iter().map(|record| format!("{:03} {record}\n", record.len() + 5)).collect()
}

/// Corrects the checksum of whatever looks like a header, so that a mutation reaches the code behind that check.
pub(crate) fn mended(tar: &[u8]) -> Vec<u8> {
    let mut tar = tar.to_vec();
    for block in tar.chunks_exact_mut(512).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    tar
}

pub(crate) fn gzip(plain: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(plain).and_then(|()| encoder.finish()).unwrap()
}

/// Whether the input is too large to be worth checking. Being large is not a fault.
pub(crate) fn is_large(blob: &[u8]) -> bool {
    const LARGEST: u64 = 256 << 10;
    let mut plain = aenv_image::decompress(blob).unwrap().take(LARGEST);
    _ = std::io::copy(&mut plain, &mut std::io::sink());
    plain.limit() == 0
}
