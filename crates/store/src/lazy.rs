//! A remote object, read on demand through the cache.

use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_layer::{Reach, Source};
use aenv_sync::lock;
use aenv_types::Id;
use backon::BlockingRetryable;
use sha2::{Digest, Sha256};

use crate::cache::{CHUNK, Key};
use crate::outage::LastOutage;
use crate::{Cache, Piece, in_memory, in_parallel, is_outage, outage};

/// No fetch crosses a multiple of this size. Each segment may come from a different node, and two nodes that had
/// claimed parts of each other's segments would deadlock.
pub const SEGMENT: u64 = 4 << 20;
/// The most chunks that one request fetches.
const MAX_FETCH: u64 = SEGMENT / CHUNK;
const PREFETCHES_AT_ONCE: usize = 8;
const MIN_BACKOFF: Duration = Duration::from_millis(50);
const MAX_BACKOFF: Duration = Duration::from_secs(2);
/// The number of the pseudo-chunk under which the object's size is cached.
const SIZE_CHUNK: u64 = u64::MAX;

/// Where an object's bytes are.
pub trait Origin: Send + Sync {
    /// The piece may hold more than `range`, and less only where the object ends. `NotFound` and `InvalidData` mean
    /// damage, and any other failure counts as an outage.
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece>;

    /// Tells the origin that bytes which it returned were corrupt.
    fn distrust(&self) {}

    /// The registry's name, or `None` for the store.
    fn registry(&self) -> Option<&str> {
        None
    }
}

/// One object's chunks in the cache.
#[derive(Clone)]
pub(crate) struct Chunks {
    cache: Arc<Cache>,
    base: Key,
}

impl Chunks {
    pub(crate) fn new(cache: Arc<Cache>, id: &Id) -> Self {
        let digest = Sha256::digest(id.as_str());
        Self { cache, base: Key::from_le_bytes(std::array::from_fn(|index| digest[index])) }
    }

    fn key(&self, chunk: u64) -> Key {
        self.base ^ Key::from(chunk)
    }

    fn keep_size(&self, size: u64) {
        self.cache.insert(self.key(SIZE_CHUNK), &size.to_le_bytes());
    }

    /// Caches every complete chunk in `piece`.
    fn keep(&self, piece: &Piece) {
        let end = piece.start + piece.bytes.len() as u64;
        let end_chunk = if end == piece.size { end.div_ceil(CHUNK) } else { end / CHUNK };
        for chunk in piece.start.div_ceil(CHUNK)..end_chunk {
            let bytes = &piece.bytes[in_memory(chunk * CHUNK - piece.start)..];
            self.cache.insert(self.key(chunk), &bytes[..bytes.len().min(in_memory(CHUNK))]);
        }
    }
}

pub(crate) struct Lazy {
    origin: Arc<dyn Origin>,
    chunks: Chunks,
    /// How long a read is tried before it fails.
    timeout: Duration,
    size: u64,
    /// The read-ahead window, in chunks. It ends where the last fetch for a reader ended.
    last_miss: Mutex<Range<u64>>,
    last_outage: LastOutage,
}

impl Lazy {
    pub(crate) fn open(origin: Arc<dyn Origin>, chunks: Chunks, timeout: Duration) -> io::Result<Self> {
        let last_outage = LastOutage::default();
        let mut lazy = Self { origin, chunks, timeout, size: 0, last_miss: Mutex::default(), last_outage };
        let mut size = [0; 8];
        if lazy.chunks.cache.read(lazy.chunks.key(SIZE_CHUNK), &mut size, 0) {
            lazy.size = u64::from_le_bytes(size);
        } else {
            lazy.chunks.cache.count(|report| report.waits += 1);
            lazy.size = lazy.fetch(0..1, timeout)?.size;
            lazy.chunks.keep_size(lazy.size);
        }
        Ok(lazy)
    }

    /// Fetches from `chunk` up to at least `needed`. Returns `None` after waiting for another thread's fetch instead.
    fn miss(&self, chunk: u64, needed: u64) -> io::Result<Option<Piece>> {
        let cache = &self.chunks.cache;
        cache.count(|report| report.waits += 1);
        // A sequential reader gets twice as much as last time.
        let last = lock(&self.last_miss).clone();
        let ahead = if chunk == last.end { 2 * (last.end - last.start) } else { 0 };
        let end = needed.max(chunk + ahead).min(end_of_segment(chunk)).min(self.size.div_ceil(CHUNK));

        let began = Instant::now();
        let claim = cache.claim((chunk..end).map(|chunk| self.chunks.key(chunk)));
        if claim.keys.is_empty() {
            cache.wait_for(self.chunks.key(chunk));
            if began.elapsed() >= self.timeout {
                self.last_outage.check_since(began)?;
            }
            return Ok(None);
        }
        let claimed = chunk..chunk + claim.keys.len() as u64;
        // The window keeps its full length even if the end of a segment cut this fetch short.
        *lock(&self.last_miss) = claimed.end.saturating_sub(ahead.min(MAX_FETCH)).min(chunk)..claimed.end;
        self.fetch(claimed, self.timeout).map(Some)
    }

    fn fetch(&self, chunks: Range<u64>, timeout: Duration) -> io::Result<Piece> {
        let began = Instant::now();
        let attempt = || self.fetch_once(chunks.start * CHUNK..chunks.end * CHUNK);
        attempt
            .retry(std::iter::successors(Some(MIN_BACKOFF), |last| Some(MAX_BACKOFF.min(2 * *last))))
            .when(|error| is_outage(error) && began.elapsed() < timeout)
            .notify(|error, _| tracing::warn!("a read will be tried again: {error}"))
            .call()
            .inspect_err(|error| self.last_outage.note(error))
    }

    fn fetch_once(&self, wanted: Range<u64>) -> io::Result<Piece> {
        let piece = self.origin.fetch(wanted.clone()).map_err(|error| match error.kind() {
            ErrorKind::NotFound | ErrorKind::InvalidData => error,
            _ => outage(error),
        })?;
        if ![0, piece.size].contains(&self.size) {
            // The cached size may be the wrong one, so the next reader must fetch it again.
            self.chunks.cache.remove(self.chunks.key(SIZE_CHUNK));
            let sizes = format!("the object had {} bytes, and now has {}", self.size, piece.size);
            return Err(io::Error::new(ErrorKind::InvalidData, sizes));
        }
        let end = piece.start + piece.bytes.len() as u64;
        if piece.start > wanted.start || !(wanted.end.min(piece.size)..=piece.size).contains(&end) {
            return Err(outage("the reply was not the range that was asked for"));
        }
        self.chunks.keep(&piece);
        self.chunks.cache.count(|report| {
            report.fetches += 1;
            report.fetched_bytes += piece.bytes.len() as u64;
        });
        Ok(piece)
    }
}

impl Source for Lazy {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_within(&self, reach: Reach, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        let end = offset
            .checked_add(buffer.len() as u64)
            .filter(|end| *end <= self.size)
            .ok_or(ErrorKind::UnexpectedEof)?;
        while offset < end {
            let (chunk, within) = (offset / CHUNK, offset % CHUNK);
            let mut length = in_memory((end - offset).min(CHUNK - within));
            if !self.chunks.cache.read(self.chunks.key(chunk), &mut buffer[..length], within) {
                if reach == Reach::Local {
                    return Err(ErrorKind::WouldBlock.into());
                }
                // Copy from the fetched piece, because the cache may have had no room for it.
                let Some(piece) = self.miss(chunk, end.div_ceil(CHUNK))? else { continue };
                let bytes = &piece.bytes[in_memory(offset - piece.start)..];
                length = bytes.len().min(buffer.len());
                buffer[..length].copy_from_slice(&bytes[..length]);
            }
            buffer = &mut buffer[length..];
            offset += length as u64;
        }
        Ok(())
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        let mut runs: Vec<Range<u64>> = Vec::new();
        let chunks_of = |range: &Range<u64>| range.start / CHUNK..range.end.min(self.size).div_ceil(CHUNK);
        for chunk in ranges.iter().flat_map(chunks_of) {
            match runs.last_mut() {
                Some(run) if (run.start..=run.end).contains(&chunk) && chunk < end_of_segment(run.start) => {
                    run.end = run.end.max(chunk + 1)
                }
                _ => runs.push(chunk..chunk + 1),
            }
        }
        // Failures are ignored: a reader that needs those chunks fetches them itself.
        let _ = in_parallel(runs, PREFETCHES_AT_ONCE, |mut run| {
            while !run.is_empty() {
                let claim = self.chunks.cache.claim(run.clone().map(|chunk| self.chunks.key(chunk)));
                let count = claim.keys.len() as u64;
                if count > 0 {
                    self.fetch(run.start..run.start + count, Duration::ZERO)?;
                }
                run.start += count.max(1);
            }
            Ok(())
        });
    }

    fn distrust(&self, range: Range<u64>) -> bool {
        self.origin.distrust();
        (range.start / CHUNK..range.end.div_ceil(CHUNK))
            .chain([SIZE_CHUNK])
            .for_each(|chunk| self.chunks.cache.remove(self.chunks.key(chunk)));
        true
    }
}

fn end_of_segment(chunk: u64) -> u64 {
    (chunk + 1).next_multiple_of(MAX_FETCH)
}

/// Writes an object to `output`, and also to the cache if `chunks` is set.
pub(crate) struct Caching<'a> {
    output: &'a mut dyn Write,
    chunks: Option<Chunks>,
    kept: u64,
    pending: Vec<u8>,
}

impl<'a> Caching<'a> {
    pub(crate) fn new(output: &'a mut dyn Write, chunks: Option<Chunks>) -> Self {
        Self { output, chunks, kept: 0, pending: Vec::new() }
    }

    pub(crate) fn finish(self) {
        if let Some(chunks) = self.chunks {
            chunks.cache.insert(chunks.key(self.kept), &self.pending);
            chunks.keep_size(self.kept * CHUNK + self.pending.len() as u64);
        }
    }
}

impl Write for Caching<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let Some(chunks) = &self.chunks else { return self.output.write(bytes) };
        let length = self.output.write(&bytes[..bytes.len().min(in_memory(CHUNK) - self.pending.len())])?;
        self.pending.extend_from_slice(&bytes[..length]);
        if self.pending.len() as u64 == CHUNK {
            chunks.cache.insert(chunks.key(self.kept), &self.pending);
            self.pending.clear();
            self.kept += 1;
        }
        Ok(length)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.output.flush()
    }
}

#[cfg(test)]
mod tests;
