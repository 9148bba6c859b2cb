//! Threads for the requests that have to wait, so that those that need not can pass them.
//!
//! Requests thus finish in any order, as a disk's may. A write is answered only once it is in its draft, so whoever
//! has waited for the answers, as a flush does, has nothing left here.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};

use tokio::runtime::{Builder, Runtime};

use crate::content::Content;

/// For reads, and as many for writes. They start on demand and end when idle. Further requests queue.
const MOST_THREADS: usize = 256;

pub(crate) struct Workers {
    reads: Pool,
    /// Apart, or a full staging would stop reads from a store that is well.
    writes: Pool,
}

impl Workers {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { reads: Pool::new("far-read")?, writes: Pool::new("slow-write")? })
    }

    pub(crate) fn read(
        &self,
        content: Content,
        length: usize,
        offset: u64,
        reply: impl FnOnce(io::Result<Vec<u8>>) + Send + 'static,
    ) {
        let read = move || {
            let mut bytes = vec![0; length];
            content.read(&mut bytes, offset).map(|()| bytes)
        };
        self.reads.start(read, reply);
    }

    pub(crate) fn write(
        &self,
        content: Content,
        data: Vec<u8>,
        offset: u64,
        reply: impl FnOnce(io::Result<()>) + Send + 'static,
    ) {
        self.writes.start(move || content.write(&data, offset), reply);
    }

    pub(crate) fn tidy(&self, work: impl FnOnce() + Send + 'static) {
        self.reads.start(|| Ok(()), |_| work());
    }
}

struct Pool(Option<Runtime>);

impl Pool {
    fn new(name: &str) -> io::Result<Self> {
        Builder::new_current_thread()
            .max_blocking_threads(MOST_THREADS)
            .thread_name(name)
            .build()
            .map(Some)
            .map(Self)
    }

    fn start<T>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send + 'static,
        reply: impl FnOnce(io::Result<T>) + Send + 'static,
    ) {
        // Even after a panic, since a device cannot be removed while a request is unanswered.
        let job = || reply(catch_unwind(AssertUnwindSafe(work)).unwrap_or(Err(rustix::io::Errno::IO.into())));
        self.0.as_ref().expect("only a drop takes it").spawn_blocking(job);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.0.take().into_iter().for_each(Runtime::shutdown_background);
    }
}
