use std::sync::atomic::{AtomicU64, Ordering};

use aenv_layer::Codec;

use super::*;

/// Injects faults: every `period`th reply is cut short, has a flipped bit, or fails, in turn.
struct Faulty {
    blob: Vec<u8>,
    period: u64,
    calls: AtomicU64,
}

impl Origin for Faulty {
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece> {
        let (call, size) = (self.calls.fetch_add(1, Ordering::Relaxed) + 1, self.blob.size());
        let mut bytes = self.blob[in_memory(range.start)..in_memory(range.end.min(size))].to_vec();
        let middle = bytes.len() / 2;
        match call.is_multiple_of(self.period).then_some(call / self.period % 3) {
            Some(0) => bytes.truncate(middle),
            Some(1) => bytes[middle] ^= 1,
            Some(_) => return Err(ErrorKind::ConnectionRefused.into()),
            None => {}
        }
        Ok(Piece { start: range.start, bytes: bytes.into(), size })
    }
}

/// Returns 16 MiB that do not compress, the same bytes as a remote object, and that object's cache.
fn remote(period: u64, bound: u64) -> (Vec<u8>, Arc<dyn Source>, Arc<Cache>) {
    let plain: Vec<u8> =
        (0..2u64 << 20).flat_map(|word| word.wrapping_mul(0x9E37_79B9_7F4A_7C15).to_le_bytes()).collect();
    let (mut blob, directory) = (Vec::new(), tempfile::tempdir().unwrap());
    aenv_layer::compress(&plain, Codec::Lz4, &mut blob).unwrap();
    let cache = Arc::new(Cache::open(directory.path(), bound).unwrap());
    let origin = Arc::new(Faulty { blob, period, calls: 0.into() });
    let lazy =
        Lazy::open(origin, Chunks::new(cache.clone(), &Id::random()), Duration::from_secs(60)).unwrap();
    (plain, aenv_layer::unwrap(Arc::new(lazy)).unwrap().file, cache)
}

#[test]
fn readers_get_the_right_bytes_through_faults_and_a_tiny_cache() {
    let (plain, file, _) = remote(7, 8 * CHUNK);
    in_parallel(0..300u64, 8, |seed| {
        let (offset, length) = (seed.wrapping_mul(0x9E37_79B9) % (15 << 20), seed * 997 % 200_000);
        assert!(file.read_range(offset, length)? == plain.read_range(offset, length)?);
        Ok(())
    })
    .unwrap();
}

#[test]
fn simultaneous_scans_fetch_each_byte_once_in_few_requests() {
    let (plain, file, cache) = remote(u64::MAX, 64 << 20);
    let scan = |_| {
        (0..plain.size())
            .step_by(128 << 10)
            .try_for_each(|offset| file.read_range(offset, 128 << 10).map(drop))
    };
    in_parallel(0..4, 4, scan).unwrap();
    let report = cache.report();
    assert!(
        report.fetched_bytes < plain.size() + plain.size() / 50 && report.fetches < 20,
        "{}",
        report.fetches
    );
}

#[test]
fn a_local_read_gets_what_is_cached_and_never_fetches() {
    let (plain, file, cache) = remote(u64::MAX, 64 << 20);
    let (mut page, offset, fetches) = ([0; 4096], 8 << 20, cache.report().fetches);
    assert!(file.read_within(Reach::Local, &mut page, offset).is_err() && cache.report().fetches == fetches);
    file.read_range(offset, 4096).unwrap();
    file.read_within(Reach::Local, &mut page, offset).unwrap();
    assert!(page[..] == plain.read_range(offset, 4096).unwrap());
}

#[test]
fn a_wrong_size_does_not_stay_in_the_cache() {
    let (directory, size) = (tempfile::tempdir().unwrap(), 3 * CHUNK);
    let cache = Arc::new(Cache::temporary(directory.path()).unwrap());
    let origin = Arc::new(Faulty { blob: vec![7; in_memory(size)], period: u64::MAX, calls: 0.into() });
    // It shows either in a reply that states another, or as damage in what is cached.
    let notices: [fn(Lazy) -> bool; 2] = [|lazy| lazy.read_range(0, 1).is_err(), |lazy| lazy.distrust(0..1)];
    for notice in notices {
        let chunks = Chunks::new(cache.clone(), &Id::random());
        let open = || Lazy::open(origin.clone(), chunks.clone(), Duration::ZERO).unwrap();
        chunks.keep_size(size - 1);
        assert!(notice(open()));
        assert_eq!(open().read_range(size - 1, 1).unwrap(), [7]);
    }
}
