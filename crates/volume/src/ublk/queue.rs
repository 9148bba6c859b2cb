//! The thread that answers one device's requests.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use io_uring::opcode::UringCmd16;
use io_uring::{IoUring, types};
use rustix::mm::{MapFlags, ProtFlags};

use super::{opcode, pack};
use crate::exports::Content;

pub(super) const DEPTH: u16 = 8;
pub(super) const LARGEST_REQUEST: u32 = 256 << 10;

const FETCH: u32 = opcode(0x20, 16);
const COMMIT_AND_FETCH: u32 = opcode(0x21, 16);
const READ: u32 = 0;
const WRITE: u32 = 1;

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
pub(super) fn spawn(
    device: u32,
    content: Content,
    lost_writes: Arc<AtomicBool>,
) -> io::Result<JoinHandle<()>> {
    let (report, ready) = mpsc::channel();
    // The driver binds a queue to the thread that first fetches from it.
    let thread = std::thread::Builder::new().name(format!("ublk{device}")).spawn(move || {
        let served = match Queue::open(device) {
            Ok(queue) => report.send(Ok(())).map(|()| queue.serve(&content, &lost_writes)),
            Err(error) => report.send(Err(error)).map(Ok),
        };
        if let Ok(Err(error)) = served {
            tracing::error!("ublk device {device} stopped: {error}");
        }
    })?;
    ready.recv().map_err(io::Error::other)??;
    Ok(thread)
}

/// Each tag's descriptor and buffer belong to the driver from a fetch until its completion, and then to us.
struct Queue {
    ring: IoUring,
    descriptors: Mapping,
    buffers: Mapping,
    device: File,
}

impl Queue {
    fn open(device: u32) -> io::Result<Self> {
        let device = File::options().read(true).write(true).open(format!("/dev/ublkc{device}"))?;
        let mut queue = Self {
            ring: IoUring::new(DEPTH.into())?,
            descriptors: Mapping::of(
                &device,
                (usize::from(DEPTH) * size_of::<Descriptor>()).next_multiple_of(4096),
            )?,
            buffers: Mapping::anonymous(usize::from(DEPTH) * LARGEST_REQUEST as usize)?,
            device,
        };
        (0..DEPTH).try_for_each(|tag| queue.submit(FETCH, tag, 0))?;
        queue.ring.submit()?;
        Ok(queue)
    }

    fn serve(mut self, content: &Content, lost_writes: &AtomicBool) -> io::Result<()> {
        let mut live_tags = DEPTH;
        while live_tags > 0 {
            match self.ring.submit_and_wait(1) {
                Err(error) if error.kind() != ErrorKind::Interrupted => return Err(error),
                _ => {}
            }
            let Some(completion) = self.ring.completion().next() else { continue };
            if completion.result() < 0 {
                live_tags -= 1;
                continue;
            }
            let tag = u16::try_from(completion.user_data()).map_err(io::Error::other)?;
            let result = self.perform(tag, content, lost_writes);
            self.submit(COMMIT_AND_FETCH, tag, result)?;
        }
        Ok(())
    }

    /// Returns the number of bytes moved, or an error number, negated.
    fn perform(&mut self, tag: u16, content: &Content, lost_writes: &AtomicBool) -> i32 {
        // SAFETY: the mapping holds `DEPTH` descriptors, and this tag's fetch has completed.
        let request =
            unsafe { self.descriptors.address.cast::<Descriptor>().add(tag.into()).read_volatile() };
        let length = request.sectors.min(LARGEST_REQUEST >> 9) << 9;
        // SAFETY: the buffer is `LARGEST_REQUEST` bytes long, and ours until the tag is committed.
        let buffer = unsafe { std::slice::from_raw_parts_mut(self.buffer(tag), length as usize) };
        let offset = request.first_sector << 9;
        let outcome = match request.operation_and_flags & 0xFF {
            READ => content.read_at(buffer, offset),
            // A guest that writes past its filesystem loses nothing that a snapshot should hold.
            WRITE => content.write_at(buffer, offset).inspect_err(|error| {
                lost_writes.fetch_or(error.kind() != ErrorKind::FileTooLarge, Ordering::Release);
            }),
            _ => Err(rustix::io::Errno::OPNOTSUPP.into()),
        };
        outcome.map_or_else(|error| -error.raw_os_error().unwrap_or(libc::EIO), |()| length.cast_signed())
    }

    fn submit(&mut self, opcode: u32, tag: u16, result: i32) -> io::Result<()> {
        let (queue, address) = (0u16, self.buffer(tag) as u64);
        let command =
            pack(&[&queue.to_ne_bytes(), &tag.to_ne_bytes(), &result.to_ne_bytes(), &address.to_ne_bytes()]);
        let entry = UringCmd16::new(types::Fd(self.device.as_raw_fd()), opcode).cmd(command).build();
        // SAFETY: the driver touches the buffer only on this thread's behalf, and the ring is closed before
        // the buffers are unmapped, because it is the earlier field.
        unsafe { self.ring.submission().push(&entry.user_data(tag.into())) }.map_err(io::Error::other)
    }

    fn buffer(&self, tag: u16) -> *mut u8 {
        self.buffers.address.cast::<u8>().wrapping_add(usize::from(tag) * LARGEST_REQUEST as usize)
    }
}

struct Mapping {
    address: *mut std::ffi::c_void,
    length: usize,
}

impl Mapping {
    fn of(file: &File, length: usize) -> io::Result<Self> {
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let address = unsafe {
            rustix::mm::mmap(std::ptr::null_mut(), length, ProtFlags::READ, MapFlags::SHARED, file, 0)
        }?;
        Ok(Self { address, length })
    }

    /// Takes memory only for the pages that get used.
    fn anonymous(length: usize) -> io::Result<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so nothing that exists is replaced.
        let address =
            unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), length, access, MapFlags::PRIVATE) }?;
        Ok(Self { address, length })
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: this is the range that was mapped, and no reference into it outlives a call.
        let _ = unsafe { rustix::mm::munmap(self.address, self.length) };
    }
}
