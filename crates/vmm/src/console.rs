//! What a VMM and its guest's console print. Only the end of it is kept, and only in memory.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use rustix::fs::{CWD, FileType, Mode};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio_util::task::AbortOnDropHandle;

/// Enough for a kernel's panic.
const KEPT: usize = 16 << 10;
const PIPE_SIZE: u64 = 64 << 10;
/// A serial port writes byte by byte, and a flood must not keep the server busy.
const BETWEEN_READS: Duration = Duration::from_millis(50);

pub(crate) struct Console {
    tail: Arc<Tail>,
    _reader: AbortOnDropHandle<io::Result<()>>,
}

struct Tail {
    pipe: AsyncFd<File>,
    bytes: Mutex<VecDeque<u8>>,
}

/// A named pipe, so that the next server can read on. Returns the VMM's end.
pub(crate) fn create(path: &Path) -> io::Result<File> {
    rustix::fs::mknodat(CWD, path, FileType::Fifo, Mode::from_raw_mode(0o622), 0)?;
    open(path)
}

/// Both ways, so that neither side ever finds the other gone.
fn open(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path)
}

impl Console {
    pub(crate) fn attend(path: &Path) -> io::Result<Self> {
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
            tokio::time::sleep(BETWEEN_READS).await;
        }
    }

    fn catch_up(&self) -> MutexGuard<'_, VecDeque<u8>> {
        let (mut bytes, mut new) = (self.bytes.lock().expect("no holder panics"), Vec::new());
        // It ends in an error, when the pipe is empty.
        let _ = self.pipe.get_ref().take(PIPE_SIZE).read_to_end(&mut new);
        let new = &new[new.len().saturating_sub(KEPT)..];
        let surplus = (bytes.len() + new.len()).saturating_sub(KEPT);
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
        let (mut pipe, console) = (create(&path).unwrap(), Console::attend(&path).unwrap());
        for (round, letter) in ["a", "b", "c"].into_iter().enumerate() {
            pipe.write_all(letter.repeat(KEPT / 2).as_bytes()).unwrap();
            assert_eq!(console.text().len(), KEPT.min((round + 1) * KEPT / 2));
        }
        assert_eq!(console.text(), "b".repeat(KEPT / 2) + &"c".repeat(KEPT / 2));
    }
}
