//! Commands to `/dev/ublk-control`. The structures are those of `linux/ublk_cmd.h`.

use std::fs::{self, DirEntry, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use backon::BlockingRetryable;
use bytemuck::{Pod, Zeroable};
use io_uring::opcode::UringCmd80;
use io_uring::{IoUring, cqueue, squeue, types};

use super::queue::MAX_REQUEST;
use super::{opcode, pack};
use crate::DRIVE_SIZE;

const READ_ONLY_COMMAND: u32 = !(1 << 30);
const GET_DEV_INFO: u32 = opcode(0x02, 32) & READ_ONLY_COMMAND;
const ADD_DEV: u32 = opcode(0x04, 32);
const DEL_DEV: u32 = opcode(0x05, 32);
const START_DEV: u32 = opcode(0x06, 32);
const STOP_DEV: u32 = opcode(0x07, 32);
const SET_PARAMS: u32 = opcode(0x08, 32);
const START_USER_RECOVERY: u32 = opcode(0x10, 32);
const END_USER_RECOVERY: u32 = opcode(0x11, 32);
const DEL_DEV_ASYNC: u32 = opcode(0x14, 32) & READ_ONLY_COMMAND;
const GET_FEATURES: u32 = opcode(0x13, 32) & READ_ONLY_COMMAND;

/// The daemon copies each request's bytes itself, so a deep queue needs no buffer for each of its slots.
const USER_COPY: u64 = 1 << 7;
/// A device outlives its daemon, and the successor gets the requests that were under way.
const USER_RECOVERY_WITH_REISSUE: u64 = 1 << 3 | 1 << 4;
const ANY_DEVICE: u32 = u32::MAX;
const NO_QUEUE: u16 = u16::MAX;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);

/// `ublksrv_ctrl_dev_info`
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct DeviceInfo {
    queues: u16,
    queue_depth: u16,
    state: u32,
    largest_request: u32,
    number: u32,
    server_pid: u64,
    flags: u64,
    /// The driver stores this value for the daemon and never looks at it.
    owner_tag: u64,
    reserved: [u64; 3],
}

/// `ublk_params`, as far as its basic part.
#[repr(C)]
#[derive(Clone, Copy, Default, Pod, Zeroable)]
struct Parameters {
    length: u32,
    parts: u32,
    attributes: u32,
    /// Logical block, physical block, optimal and least request, as powers of two.
    size_shifts: [u8; 4],
    largest_request_sectors: u32,
    chunk_sectors: u32,
    sectors: u64,
    boundary_mask: u64,
}

pub(super) struct Control(File);

impl Control {
    pub(super) fn open() -> io::Result<Self> {
        let unavailable = |why: &str, error| io::Error::other(format!("ublk is unavailable: {why}: {error}"));
        let file = File::options().read(true).write(true).open("/dev/ublk-control");
        let control = Self(file.map_err(|error| unavailable("/dev/ublk-control", error))?);
        let features = control.command(GET_FEATURES, ANY_DEVICE, &mut 0u64, 0);
        features.map_err(|error| unavailable("it needs Linux 6.5 and io_uring", error))?;
        Ok(control)
    }

    pub(super) fn add(&self, queue_depth: u16, owner_tag: u64) -> io::Result<u32> {
        let mut info = DeviceInfo {
            queues: 1,
            queue_depth,
            largest_request: MAX_REQUEST,
            number: ANY_DEVICE,
            flags: USER_COPY | USER_RECOVERY_WITH_REISSUE,
            owner_tag,
            ..DeviceInfo::default()
        };
        self.command(ADD_DEV, ANY_DEVICE, &mut info, 0)?;
        Ok(info.number)
    }

    pub(super) fn devices(&self, owner_tag: u64) -> io::Result<impl Iterator<Item = u32>> {
        let number = |entry: DirEntry| entry.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok();
        Ok(fs::read_dir("/dev")?.flatten().filter_map(number).filter(move |&device| {
            let mut info = DeviceInfo::default();
            self.command(GET_DEV_INFO, device, &mut info, 0).is_ok() && info.owner_tag == owner_tag
        }))
    }

    /// Declares no write cache: a write is as safe as it will be once it is acknowledged.
    pub(super) fn set_geometry(&self, device: u32, read_only: bool) -> io::Result<()> {
        let mut parameters = Parameters {
            length: size_of::<Parameters>().try_into().map_err(io::Error::other)?,
            parts: 1,
            attributes: read_only.into(),
            size_shifts: [9, 12, 12, 9],
            largest_request_sectors: MAX_REQUEST >> 9,
            sectors: DRIVE_SIZE >> 9,
            ..Parameters::default()
        };
        self.command(SET_PARAMS, device, &mut parameters, 0)
    }

    pub(super) fn start(&self, device: u32) -> io::Result<()> {
        self.command(START_DEV, device, &mut (), std::process::id().into())
    }

    pub(super) fn stop(&self, device: u32) -> io::Result<()> {
        self.command(STOP_DEV, device, &mut (), 0)
    }

    /// Retries until the driver has noticed that the previous daemon died.
    pub(super) fn start_recovery(&self, device: u32) -> io::Result<()> {
        let began = Instant::now();
        let start = || self.command(START_USER_RECOVERY, device, &mut (), 0);
        start
            .retry(std::iter::repeat(Duration::from_millis(10)))
            .when(|error| error.kind() == ErrorKind::ResourceBusy && began.elapsed() < RECOVERY_TIMEOUT)
            .call()
    }

    pub(super) fn end_recovery(&self, device: u32) -> io::Result<()> {
        self.command(END_USER_RECOVERY, device, &mut (), std::process::id().into())
    }

    /// Before Linux 6.9 this waits until nothing has the device open.
    pub(super) fn delete(&self, device: u32) -> io::Result<()> {
        self.command(DEL_DEV_ASYNC, device, &mut (), 0).or_else(|_| self.command(DEL_DEV, device, &mut (), 0))
    }

    /// Each command has a ring of its own, so that a slow one holds up no other.
    fn command<T: Pod>(&self, opcode: u32, device: u32, buffer: &mut T, argument: u64) -> io::Result<()> {
        let mut ring = IoUring::<squeue::Entry128, cqueue::Entry>::builder().build(1)?;
        let length = u16::try_from(size_of::<T>()).map_err(io::Error::other)?;
        let address = if length == 0 { 0 } else { std::ptr::from_mut(buffer) as u64 };
        let command = pack(&[
            &device.to_ne_bytes(),
            &NO_QUEUE.to_ne_bytes(),
            &length.to_ne_bytes(),
            &address.to_ne_bytes(),
            &argument.to_ne_bytes(),
        ]);
        let entry = UringCmd80::new(types::Fd(self.0.as_raw_fd()), opcode).cmd(command).build();
        // SAFETY: the driver touches at most `length` bytes of `buffer`, which is valid with any content (`Pod`) and
        // stays borrowed until the command completes or turns out never to have been submitted.
        unsafe { ring.submission().push(&entry) }.map_err(io::Error::other)?;
        loop {
            match ring.submit_and_wait(1) {
                Err(error) if error.kind() != ErrorKind::Interrupted && !ring.submission().is_empty() => {
                    return Err(error);
                }
                _ => {}
            }
            match ring.completion().next().map(|completion| completion.result()) {
                Some(0..) => return Ok(()),
                Some(error) => return Err(io::Error::from_raw_os_error(-error)),
                None => {}
            }
        }
    }
}
