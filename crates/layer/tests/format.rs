//! What layers look like on disk.
#![cfg(test)]

use std::sync::Arc;

use aenv_layer::{BlockDevice, FileSource, Layer, Reach, Source, Stack};
use sha2::{Digest, Sha256};
use tempfile::TempDir;

const MIB: usize = 1 << 20;
/// A header, one block of index and a trailer.
const OVERHEAD: usize = 3 * 4096;

fn sealed(device: &BlockDevice, directory: &TempDir) -> Option<Vec<u8>> {
    device.seal(directory.path().join("next"), |path| std::fs::read(path)).unwrap()
}

fn scratch_device() -> (BlockDevice, TempDir) {
    let directory = tempfile::tempdir().unwrap();
    (BlockDevice::open(Arc::default(), 64 << 20, directory.path().join("top")).unwrap(), directory)
}

#[test]
fn fields_lie_where_overlaybd_reads_them() {
    let (device, directory) = scratch_device();
    device.write_at(&[7; 1024], 4096).unwrap();
    device.write_at(&[0; 4096], 8192).unwrap();
    let file = sealed(&device, &directory).unwrap();
    let word = |at: usize| u64::from_le_bytes(file[at..at + 8].try_into().unwrap());
    let (index, trailer) = (4096 + 1024, file.len() - 4096);

    assert_eq!(hex::encode(&file[..32]), "4c534d5400010200657e63d29444084ca2d2c8ec4fcfae8a8601000007000000");
    assert_eq!(file[trailer + 28], 6);
    assert_eq!([32, 40, 48].map(|at| word(trailer + at)), [index as u64, 256, 64 << 20]);
    assert_eq!([word(index), word(index + 8)], [8 | 2 << 50, 8]);
    assert_eq!([word(index + 16), word(index + 24)], [16 | 8 << 50, 8 | 1 << 55]);
    assert_eq!(word(index + 32), (1 << 50) - 1);
}

#[test]
fn zeros_rewrites_and_unchanged_pages_take_no_room() {
    let (device, directory) = scratch_device();
    device.write_at(&vec![0; 8 * MIB], 0).unwrap();
    (1..=5).for_each(|round| device.write_at(&vec![round; MIB], 0).unwrap());
    assert_eq!(sealed(&device, &directory).unwrap().len(), MIB + OVERHEAD);

    let mut same = vec![5; MIB];
    device.write_changes_at(Reach::Remote, &same, 0).unwrap();
    assert_eq!(sealed(&device, &directory), None);

    same[100_000] = 6;
    device.write_changes_at(Reach::Remote, &same, 0).unwrap();
    assert_eq!(sealed(&device, &directory).unwrap().len(), 4096 + OVERHEAD);
}

#[test]
fn a_write_longer_than_an_entry_reads_back_wherever_the_layer_is_placed() {
    let (device, directory) = scratch_device();
    let data: Vec<u8> = (0..5 << 20).flat_map(u32::to_le_bytes).collect();
    device.write_at(&data, 0).unwrap();
    let stack = Stack::default().with(&Layer::open(sealed(&device, &directory).unwrap()).unwrap(), 1 << 30);
    assert!(stack.read_range(1 << 30, data.len() as u64).unwrap() == data);
}

#[test]
fn what_is_placed_past_the_last_offset_is_left_out() {
    let (device, directory) = scratch_device();
    device.write_at(&[7; 8192], 0).and_then(|()| device.write_at(&[8; 512], 1 << 20)).unwrap();
    let stack =
        Stack::default().with(&Layer::open(sealed(&device, &directory).unwrap()).unwrap(), u64::MAX - 4095);
    assert_eq!(stack.read_range(u64::MAX - 4096, 2).unwrap(), [0, 7]);
    assert!(stack.read_range(0, 2 << 20).unwrap() == vec![0; 2 * MIB]);
}

#[test]
fn writes_past_the_quota_are_refused() {
    let (device, _directory) = scratch_device();
    for offset in [(64 << 20) - 511, u64::MAX] {
        assert_eq!(device.write_at(&[1; 512], offset).unwrap_err().kind(), std::io::ErrorKind::FileTooLarge);
    }
}

#[test]
fn a_tar_wrapper_is_seen_through() {
    let (device, directory) = scratch_device();
    device.write_at(b"hello", 700).unwrap();
    let file = sealed(&device, &directory).unwrap();
    for pax in [false, true] {
        let mut archive = tar::Builder::new(Vec::new());
        let mut header = tar::Header::new_ustar();
        header.set_size(if pax { 0 } else { file.len() as u64 });
        if pax {
            archive.append_pax_extensions([("size", file.len().to_string().as_bytes())]).unwrap();
        }
        archive.append_data(&mut header, "overlaybd.commit", &file[..]).unwrap();
        let stack = Stack::default().with(&Layer::open(archive.into_inner().unwrap()).unwrap(), 0);
        assert_eq!(stack.read_range(700, 5).unwrap(), b"hello");
    }
}

#[test]
#[ignore = "set OVERLAYBD_HELLO to the hello-world layer in containerd/accelerated-container-image's test data"]
fn a_layer_written_by_overlaybd_reads() {
    let path = std::env::var_os("OVERLAYBD_HELLO").unwrap();
    let layer = Layer::open(FileSource::open(path.as_ref()).unwrap()).unwrap();
    let file = layer.file().read_range(0, layer.file().size()).unwrap();
    assert_eq!(
        hex::encode(Sha256::digest(file)),
        "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea"
    );
    assert_eq!(Stack::default().with(&layer, 0).read_range(1080, 2).unwrap(), [0x53, 0xEF], "ext4's magic");
}
