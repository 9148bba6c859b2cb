//! What a VMM and its guest's console print. Only the end of it is kept, and only in memory.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use aenv_sync::lock;
use rustix::fs::{CWD, FileType, Mode};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_util::task::AbortOnDropHandle;

/// Enough for a kernel's panic.
const MAX_TAIL: usize = 16 << 10;
const PIPE_SIZE: u64 = 64 << 10;
/// A serial port writes byte by byte, and a flood must not keep the server busy.
const READ_INTERVAL: Duration = Duration::from_millis(50);

pub(crate) struct Console {
    tail: Arc<Tail>,
    _reader: AbortOnDropHandle<io::Result<()>>,
}

struct Tail {
    pipe: AsyncFd<File>,
    bytes: Mutex<VecDeque<u8>>,
}

/// Creates the log and returns the VMM's end. It is a named pipe, so that the next server can go on reading it.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(0o622), 0)?;
    open(path)
}

/// Opens the pipe for both reading and writing, so that neither side ever gets an end of file or EPIPE.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Console {
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        // SAFETY: a `File` stays open and the same until it is dropped.
        let pipe = unsafe { AsyncFd::register_with_interest(open(path)?, Interest::READABLE) }?;
        let tail = Arc::new(Tail { pipe, bytes: Mutex::default() });
        Ok(Self { _reader: AbortOnDropHandle::new(tokio::spawn(tail.clone().follow())), tail })
    }

    pub(crate) fn text(&self) -> String {
        String::from_utf8_lossy(self.tail.catch_up().make_contiguous()).into_owned()
    }
}

impl Tail {
    async fn follow(self: Arc<Self>) -> io::Result<()> {
        loop {
            self.pipe.readable().await?.clear_ready();
            drop(self.catch_up());
            tokio::time::sleep(READ_INTERVAL).await;
        }
    }

    fn catch_up(&self) -> MutexGuard<'_, VecDeque<u8>> {
        let mut bytes = lock(&self.bytes);
        let mut new = Vec::new();
        // The read fails with `WouldBlock` once the pipe is empty.
        let _ = self.pipe.get_ref().take(PIPE_SIZE).read_to_end(&mut new);
        let new = &new[new.len().saturating_sub(MAX_TAIL)..];
        let surplus = (bytes.len() + new.len()).saturating_sub(MAX_TAIL);
        bytes.drain(..surplus);
        bytes.extend(new);
        bytes
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    #[tokio::test]
    async fn only_the_end_is_kept() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let (mut pipe, console) = (create(&path).unwrap(), Console::open(&path).unwrap());
        for (round, letter) in ["a", "b", "c"].into_iter().enumerate() {
            pipe.write_all(letter.repeat(MAX_TAIL / 2).as_bytes()).unwrap();
            assert_eq!(console.text().len(), MAX_TAIL.min((round + 1) * MAX_TAIL / 2));
        }
        assert_eq!(console.text(), "b".repeat(MAX_TAIL / 2) + &"c".repeat(MAX_TAIL / 2));
    }
}
