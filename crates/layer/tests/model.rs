//! A block device must behave as a plain byte array, whatever is written, sealed and reopened.
#![cfg(test)]

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aenv_layer::{BlockDevice, Codec, FileSource, Layer, Reach, Source, Stack, compress, in_memory};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SIZE: usize = 96 << 10;

#[derive(Clone, Debug)]
enum Step {
    Write {
        offset: usize,
        length: usize,
        fill: u8,
        only_changes: bool,
    },
    /// Writes every page whose bit is set.
    Scatter {
        pages: u32,
        fill: u8,
    },
    Read {
        offset: usize,
        length: usize,
    },
    Seal,
    FailToSeal,
    /// Its process dies, and another takes over.
    TakeOver,
    /// Forgets unsealed writes and reads the layers back from their files.
    Reopen(Option<Codec>),
}

fn range() -> impl Strategy<Value = (usize, usize)> {
    (prop_oneof![Just(1), Just(512), Just(4096)], 0..SIZE, 0..24_000usize)
        .prop_map(|(unit, offset, length)| (offset / unit * unit, length.min(SIZE - offset) / unit * unit))
}

fn step() -> impl Strategy<Value = Step> {
    let fill = prop_oneof![Just(0), Just(1), any::<u8>()];
    prop_oneof![
        2 => (any::<u32>(), fill.clone()).prop_map(|(pages, fill)| Step::Scatter { pages, fill }),
        8 => (range(), fill, any::<bool>())
            .prop_map(|((offset, length), fill, only_changes)| Step::Write { offset, length, fill, only_changes }),
        3 => range().prop_map(|(offset, length)| Step::Read { offset, length }),
        3 => Just(Step::Seal),
        1 => Just(Step::FailToSeal),
        1 => Just(Step::TakeOver),
        1 => prop_oneof![Just(None), Just(Some(Codec::Lz4)), Just(Some(Codec::Zstd))].prop_map(Step::Reopen),
    ]
}

fn open(path: &Path, codec: Option<Codec>) -> Layer {
    let file = FileSource::open(path).unwrap();
    let Some(codec) = codec else { return Layer::open(file).unwrap() };
    let mut blob = Vec::new();
    compress(&file, codec, &mut blob).unwrap();
    Layer::open(blob).unwrap()
}

fn read(source: &dyn Source, offset: usize, length: usize) -> Vec<u8> {
    // Not zeros, so that a byte left unwritten shows.
    let mut bytes = vec![0xEE; length];
    source.read_at(&mut bytes, offset as u64).unwrap();
    bytes
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_device_is_a_byte_array(steps in prop::collection::vec(step(), 1..60)) {
        let directory = tempfile::tempdir().unwrap();
        let top = |number: usize| directory.path().join(format!("top-{number}"));
        let mut device = BlockDevice::open(Arc::default(), SIZE as u64, top(0)).unwrap();
        let mut model = vec![0u8; SIZE];
        let mut files: Vec<PathBuf> = Vec::new();
        let mut history = vec![(device.sealed(), model.clone())];

        for step in steps {
            match step {
                Step::Write { offset, length, fill, only_changes } => {
                    // Varies with the position, so that misplaced bytes show; a fill of zero gives zeros.
                    let data: Vec<u8> = (offset..offset + length).map(|at| fill.wrapping_mul((at % 251).to_le_bytes()[0])).collect();
                    match only_changes {
                        true => device.write_changes_at(Reach::Local, &data, offset as u64).unwrap(),
                        false => device.write_at(&data, offset as u64).unwrap(),
                    }
                    model[offset..offset + length].copy_from_slice(&data);
                }
                Step::Scatter { pages, fill } => {
                    let chosen = || (0..SIZE).step_by(4096).filter(|at| pages >> (at / 4096) & 1 == 1);
                    chosen().for_each(|at| model[at..][..4096].fill(fill.wrapping_mul((at % 251).to_le_bytes()[0])));
                    device.write_scattered(&Vec::from_iter(chosen().map(|at| (at as u64, &model[at..][..4096])))).unwrap();
                }
                Step::Read { offset, length } => prop_assert!(read(&device, offset, length) == model[offset..offset + length]),
                Step::Seal => {
                    let path = directory.path().join(files.len().to_string());
                    files.extend(device.seal(top(files.len() + 1), |file| std::fs::hard_link(file, &path).map(|()| path)).unwrap());
                    history.push((device.sealed(), model.clone()));
                }
                Step::FailToSeal => prop_assert!(!matches!(device.seal(top(0), |_| Err::<(), _>(io::Error::other("full"))), Ok(Some(())))),
                Step::TakeOver => {
                    let successor = BlockDevice::open(device.sealed(), SIZE as u64, top(files.len())).unwrap();
                    std::mem::forget(std::mem::replace(&mut device, successor));
                }
                Step::Reopen(codec) => {
                    let stack = files.iter().fold(Stack::default(), |stack, path| stack.with(&open(path, codec), 0));
                    drop(device);
                    device = BlockDevice::open(Arc::new(stack), SIZE as u64, top(files.len())).unwrap();
                    model.clone_from(&history.last().unwrap().1);
                }
            }
            prop_assert!(read(&device, 0, SIZE) == model);
        }
        let layers = Vec::from_iter(files.iter().map(|path| open(path, None)));
        let [lower, whole] = [layers.len() / 2, layers.len()]
            .map(|depth| layers[..depth].iter().fold(Stack::default(), |stack, layer| stack.with(layer, 0)));
        let mut patched = read(&lower, 0, SIZE);
        for range in whole.changes(&lower, &layers[layers.len() / 2..]) {
            whole.read_at(&mut patched[in_memory(range.start)..in_memory(range.end)], range.start).unwrap();
        }
        prop_assert!(patched == read(&whole, 0, SIZE), "a change is missing");
        for (stack, then) in history {
            prop_assert!(read(&*stack, 0, SIZE) == then, "a sealed stack changed");
        }
    }

    #[test]
    fn damage_is_an_error_and_never_a_panic(
        codec in prop_oneof![Just(None), Just(Some(Codec::Lz4)), Just(Some(Codec::Zstd))],
        flips in prop::collection::vec((any::<prop::sample::Index>(), 1..=255u8), 1..40),
    ) {
        let directory = tempfile::tempdir().unwrap();
        let device = BlockDevice::open(Arc::default(), SIZE as u64, directory.path().join("top")).unwrap();
        (0..40).for_each(|n| device.write_at(&[n + 1; 512], u64::from(n) * 1024).unwrap());
        let mut blob = device.seal(PathBuf::new(), |path| std::fs::read(path)).unwrap().unwrap();
        if let Some(codec) = codec {
            compress(&std::mem::take(&mut blob), codec, &mut blob).unwrap();
        }
        for (index, bits) in flips {
            *index.get_mut(&mut blob) ^= bits;
        }
        let mut bytes = vec![0; SIZE];
        let outcome = Layer::open(blob).and_then(|layer| Stack::default().with(&layer, 0).read_at(&mut bytes, 0));
        // Only ZFile has checksums, so only it promises the right bytes or none.
        prop_assert!(outcome.is_err() || codec.is_none() || bytes == read(&device, 0, SIZE));
    }
}

#[test]
fn a_range_of_many_pieces_is_stored_anew_only_if_it_keeps_being_rewritten() {
    let directory = tempfile::tempdir().unwrap();
    let open = || BlockDevice::open(Arc::default(), SIZE as u64, directory.path().join("top")).unwrap();
    let device = open();
    (0..SIZE).step_by(512).rev().for_each(|offset| device.write_at(&[1; 512], offset as u64).unwrap());
    for (fill, copies) in [(2, 1), (3, 2), (4, 2)] {
        let mut data = vec![fill; SIZE];
        data[..4096].fill(0);
        device.write_at(&data, 0).unwrap();
        assert_eq!(device.unsealed_bytes().div_ceil(SIZE as u64), copies);
        let successor = std::mem::ManuallyDrop::new(open());
        assert!(read(&device, 0, SIZE) == data && read(&*successor, 0, SIZE) == data);
    }
}
