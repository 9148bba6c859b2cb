//! The threads that take the kernel's requests.
//!
//! The kernel wakes the reader that has waited longest, whose stack and buffers are the coldest in the CPU's caches. So
//! only a few threads wait in the kernel, and another is woken when all of those are busy.

use std::io::{ErrorKind, Read};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use memmap2::MmapMut;

use super::abi::Request;
use super::buffer;
use super::files::Files;
use crate::lock;

/// The limit is high because each thread may block on the host's disk.
const MAX_THREADS: usize = 64;
const MAX_READING: usize = 2;
/// A thread that has rested this long frees its buffers. Mapping them anew costs more than most requests do.
const BUFFER_IDLE_TIME: Duration = Duration::from_secs(1);

pub(super) struct Readers {
    files: Arc<Files>,
    counts: Mutex<Counts>,
    needed: Condvar,
}

#[derive(Default)]
struct Counts {
    threads: usize,
    reading: usize,
    resting: usize,
}

impl Readers {
    pub(super) fn start(files: Arc<Files>) {
        let readers = Arc::new(Self { files, counts: Mutex::default(), needed: Condvar::new() });
        readers.wake_another(&mut lock(&readers.counts));
    }

    fn wake_another(self: &Arc<Self>, counts: &mut Counts) {
        if counts.resting > 0 {
            self.needed.notify_one();
        } else if counts.threads < MAX_THREADS {
            let readers = self.clone();
            let spawned = std::thread::Builder::new().name("fuse".into()).spawn(move || readers.run());
            counts.threads += usize::from(spawned.is_ok());
        }
    }

    /// Answers requests until the filesystem is unmounted.
    fn run(self: Arc<Self>) {
        let mut buffers = None;
        loop {
            self.wait_for_turn(&mut buffers);
            let new = || (buffer::resident().expect("the host has memory"), Vec::new());
            let (buffer, read_buffer) = buffers.get_or_insert_with(new);
            let read = (&self.files.channel.0).read(buffer);
            self.end_turn();
            match read.map(|length| Request::parse(&buffer[..length])) {
                Ok(Some(request)) => self.files.answer(request, read_buffer),
                Err(error) if matches!(error.kind(), ErrorKind::Interrupted | ErrorKind::NotFound) => {}
                Ok(None) | Err(_) => return,
            }
        }
    }

    fn wait_for_turn(&self, buffers: &mut Option<(MmapMut, Vec<u8>)>) {
        let mut counts = lock(&self.counts);
        counts.resting += 1;
        let is_crowded = |counts: &mut Counts| counts.reading >= MAX_READING;
        counts =
            self.needed.wait_timeout_while(counts, BUFFER_IDLE_TIME, is_crowded).expect("no holder panics").0;
        if is_crowded(&mut counts) {
            drop(counts);
            *buffers = None;
            counts = self.needed.wait_while(lock(&self.counts), is_crowded).expect("no holder panics");
        }
        counts.resting -= 1;
        counts.reading += 1;
    }

    fn end_turn(self: &Arc<Self>) {
        let mut counts = lock(&self.counts);
        counts.reading -= 1;
        if counts.reading == 0 {
            self.wake_another(&mut counts);
        }
    }
}
