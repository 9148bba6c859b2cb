//! The thread that answers one device's requests. Requests that must wait go to the workers, which post them back.

use std::fs::File;
use std::io::{self, ErrorKind, PipeReader, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread::JoinHandle;

use aenv_layer::Reach;
use io_uring::opcode::{PollAdd, UringCmd16};
use io_uring::{IoUring, squeue, types};
use memmap2::{MmapOptions, MmapRaw};
use rustix::thread::{CapabilitySet, CapabilitySets, capabilities, set_capabilities};

use super::{depth_for, opcode, pack};
use crate::content::Content;
use crate::lock;
use crate::requester::Requester;
use crate::workers::{Pending, Workers};

pub(super) const MAX_REQUEST: u32 = 256 << 10;

const FETCH: u32 = opcode(0x20, 16);
const COMMIT_AND_FETCH: u32 = opcode(0x21, 16);
const READ: u32 = 0;
const WRITE: u32 = 1;
/// The user data of the completion that the mailbox's bell causes. Other completions carry their request's tag.
const BELL: u64 = u64::MAX;

/// `ublksrv_io_desc`
#[repr(C)]
#[derive(Clone, Copy)]
struct Descriptor {
    operation_and_flags: u32,
    sectors: u32,
    first_sector: u64,
    address: u64,
}

/// Returns once the thread waits for requests, which the device needs before it can start.
pub(super) fn spawn(device: u32, content: Content, workers: Arc<Workers>) -> io::Result<JoinHandle<()>> {
    let (report, ready) = mpsc::channel();
    // The driver binds a queue to the thread that first fetches from it.
    let thread = std::thread::Builder::new().name(format!("ublk{device}")).spawn(move || {
        let served = match without_admin_rights(|| Queue::open(device, content, workers)) {
            Ok(queue) => report.send(Ok(())).map(|()| queue.serve()),
            Err(error) => report.send(Err(error)).map(Ok),
        };
        if let Ok(Err(error)) = served {
            tracing::error!("ublk device {device} stopped: {error}");
        }
    })?;
    ready.recv().map_err(io::Error::other)??;
    Ok(thread)
}

/// Runs `work` without `CAP_SYS_ADMIN`. If the first fetch had it, the host would scan the guest's disk for partitions.
fn without_admin_rights<T>(work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let own = capabilities(None)?;
    set_capabilities(None, CapabilitySets { effective: own.effective - CapabilitySet::SYS_ADMIN, ..own })?;
    let outcome = work();
    set_capabilities(None, own)?;
    outcome
}

#[derive(Clone, Copy)]
struct Request {
    tag: u16,
    operation: u32,
    offset: u64,
    length: u32,
}

/// Where workers leave what they have finished, with the bytes that they read.
struct Mailbox {
    finished: Mutex<Vec<(Request, io::Result<Vec<u8>>)>>,
    /// A pipe that gets a byte for each finished request, to wake the queue's thread.
    bell: (PipeReader, PipeWriter),
}

impl Mailbox {
    fn post(&self, request: Request, outcome: io::Result<Vec<u8>>) {
        lock(&self.finished).push((request, outcome));
        (&self.bell.1).write_all(&[0]).expect("both ends are open");
    }

    /// Takes the finished requests. The pipe is drained first, so that a later post wakes the thread again.
    fn take(&self) -> Vec<(Request, io::Result<Vec<u8>>)> {
        let _ = (&self.bell.0).read(&mut [0; 512]);
        std::mem::take(&mut lock(&self.finished))
    }
}

/// Each tag's descriptor belongs to the driver from a fetch until its completion, and then to us.
struct Queue {
    ring: IoUring,
    descriptors: MmapRaw,
    device: File,
    mailbox: Arc<Mailbox>,
    content: Content,
    workers: Arc<Workers>,
}

impl Queue {
    fn open(device: u32, content: Content, workers: Arc<Workers>) -> io::Result<Self> {
        let depth = depth_for(&content);
        let device = File::options().read(true).write(true).open(format!("/dev/ublkc{device}"))?;
        let length = (usize::from(depth) * size_of::<Descriptor>()).next_multiple_of(4096);
        let mut queue = Self {
            ring: IoUring::new(u32::from(depth) + 1)?,
            descriptors: MmapOptions::new().len(length).map_raw_read_only(&device)?,
            device,
            mailbox: Arc::new(Mailbox { finished: Mutex::default(), bell: io::pipe()? }),
            content,
            workers,
        };
        (0..depth).try_for_each(|tag| queue.command(FETCH, tag, 0))?;
        queue.listen()?;
        queue.ring.submit()?;
        Ok(queue)
    }

    fn serve(mut self) -> io::Result<()> {
        let mut live_tags = depth_for(&self.content);
        // The buffer takes memory only for the pages that get used.
        let mut buffer = vec![0; MAX_REQUEST as usize];
        while live_tags > 0 {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            let Some(completion) = self.ring.completion().next() else { continue };
            if completion.user_data() == BELL {
                for (request, outcome) in self.mailbox.take() {
                    self.commit(request, outcome.and_then(|bytes| self.deliver(request, &bytes)))?;
                }
                self.listen()?;
            } else if completion.result() < 0 {
                live_tags -= 1;
            } else {
                let request = self.request(u16::try_from(completion.user_data()).map_err(io::Error::other)?);
                if let Some(outcome) = self.begin(request, &mut buffer[..request.length as usize]) {
                    self.commit(request, outcome)?;
                }
            }
        }
        Ok(())
    }

    fn request(&self, tag: u16) -> Request {
        // SAFETY: the mapping holds a descriptor for each tag, and this tag's fetch has completed.
        let Descriptor { operation_and_flags, sectors, first_sector, .. } =
            unsafe { self.descriptors.as_ptr().cast::<Descriptor>().add(tag.into()).read_volatile() };
        let length = sectors.min(MAX_REQUEST >> 9) << 9;
        Request { tag, operation: operation_and_flags & 0xFF, offset: first_sector << 9, length }
    }

    /// Returns the outcome, unless that will come by the mailbox.
    fn begin(&self, request: Request, buffer: &mut [u8]) -> Option<io::Result<()>> {
        let Self { content, workers, .. } = self;
        let offset = request.offset;
        let mailbox = self.mailbox.clone();
        let pending = |obstacle| Pending {
            content: content.clone(),
            offset,
            obstacle,
            requester: Requester::default(),
        };
        match request.operation {
            READ => {
                let Err(obstacle) = content.read(Reach::Local, buffer, offset) else {
                    return Some(self.deliver(request, buffer));
                };
                workers.read(pending(obstacle), buffer.len(), move |read| mailbox.post(request, read));
            }
            WRITE => {
                if let Err(error) = self.device.read_exact_at(buffer, window(request.tag)) {
                    return Some(Err(content.fail("a write", &error)));
                }
                let Err(obstacle) = content.write(Reach::Local, buffer, offset) else { return Some(Ok(())) };
                workers.write(pending(obstacle), buffer.to_vec(), move |written| {
                    mailbox.post(request, written.map(|()| Vec::new()));
                });
            }
            _ => return Some(Err(rustix::io::Errno::OPNOTSUPP.into())),
        }
        None
    }

    fn deliver(&self, request: Request, bytes: &[u8]) -> io::Result<()> {
        let delivered = self.device.write_all_at(bytes, window(request.tag));
        delivered.map_err(|error| self.content.fail("a read", &error))
    }

    fn commit(&mut self, request: Request, outcome: io::Result<()>) -> io::Result<()> {
        let errno = |error: io::Error| -error.raw_os_error().unwrap_or(libc::EIO);
        let result = outcome.map_or_else(errno, |()| request.length.cast_signed());
        self.command(COMMIT_AND_FETCH, request.tag, result)
    }

    /// `result` is the number of bytes moved, or an error number, negated.
    fn command(&mut self, opcode: u32, tag: u16, result: i32) -> io::Result<()> {
        let queue = 0u16;
        let command = pack(&[&queue.to_ne_bytes(), &tag.to_ne_bytes(), &result.to_ne_bytes()]);
        let entry = UringCmd16::new(types::Fd(self.device.as_raw_fd()), opcode).cmd(command).build();
        self.push(&entry.user_data(tag.into()))
    }

    fn listen(&mut self) -> io::Result<()> {
        let entry = PollAdd::new(types::Fd(self.mailbox.bell.0.as_raw_fd()), libc::POLLIN as u32).build();
        self.push(&entry.user_data(BELL))
    }

    fn push(&mut self, entry: &squeue::Entry) -> io::Result<()> {
        // SAFETY: no entry names any memory, and the files that they name outlive the ring, which is the first field.
        unsafe { self.ring.submission().push(entry) }.map_err(io::Error::other)
    }
}

/// Where in the character device a tag's bytes are: `UBLKSRV_IO_BUF_OFFSET` and `UBLK_TAG_OFF`.
fn window(tag: u16) -> u64 {
    0x8000_0000 + (u64::from(tag) << 25)
}
