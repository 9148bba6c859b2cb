//! The few messages of `linux/fuse.h` that exports need.
//!
//! They are implemented here because no library can join a connection that another process has initialised.

use std::fs::File;
use std::io::{self, IoSlice, Write};

use rustix::io::Errno;

pub(super) const ROOT: u64 = 1;
pub(super) const MAX_WRITE: u32 = 1 << 20;
/// The kernel refuses to read into less than its largest request.
pub(super) const BUFFER_SIZE: usize = MAX_WRITE as usize + 4096;

pub(super) const DIRECT_IO: u32 = 1 << 0;
pub(super) const KEEP_CACHE: u32 = 1 << 1;
pub(super) const NO_FLUSH: u32 = 1 << 5;

/// How many seconds the kernel may cache metadata. A file's attributes never change, and no name is used twice.
const FOREVER: u64 = 1 << 30;

pub(super) struct Request<'a> {
    pub(super) number: u64,
    pub(super) inode: u64,
    /// The ID of the thread that asks, or 0.
    pub(super) thread: u32,
    pub(super) operation: Operation<'a>,
}

pub(super) enum Operation<'a> {
    Init { read_ahead: u32, can_resend: bool },
    Lookup(&'a [u8]),
    GetAttributes,
    SetAttributes,
    Open,
    Read { offset: u64, length: u32 },
    Write { offset: u64, data: &'a [u8] },
    Allocate,
    Statistics,
    FlushOrClose,
    Forget,
    Other,
}

impl<'a> Request<'a> {
    pub(super) fn parse(bytes: &'a [u8]) -> Option<Self> {
        const HAS_RESEND: u32 = 1 << (39 - 32);
        let word = |at: usize| Some(u32::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
        let operation = match word(4)? {
            1 => Operation::Lookup(bytes.get(40..)?.strip_suffix(&[0])?),
            2 | 42 => Operation::Forget,
            3 => Operation::GetAttributes,
            4 => Operation::SetAttributes,
            14 => Operation::Open,
            15 => Operation::Read { offset: long(48)?, length: word(56)? },
            16 => Operation::Write { offset: long(48)?, data: bytes.get(80..)? },
            17 => Operation::Statistics,
            18 | 20 | 25 => Operation::FlushOrClose,
            26 => {
                Operation::Init { read_ahead: word(48)?, can_resend: word(56).unwrap_or(0) & HAS_RESEND != 0 }
            }
            43 => Operation::Allocate,
            _ => Operation::Other,
        };
        Some(Self { number: long(8)?, inode: long(16)?, thread: word(32)?, operation })
    }
}

pub(super) struct Attributes {
    pub(super) inode: u64,
    pub(super) size: u64,
    pub(super) mode: u32,
}

/// The bytes of a reply's C structure, built field by field.
#[derive(Default)]
pub(super) struct Reply(pub(super) Vec<u8>);

impl Reply {
    pub(super) fn init(read_ahead: u32) -> Self {
        const ASYNC_READ_BIG_WRITES_AND_MAX_PAGES: u32 = 1 << 0 | 1 << 5 | 1 << 22;
        // Read-ahead counts as background work, and with the default limit a few stalled reads would block all of it.
        let background_limits = u32::MAX;
        let version = Self::default().words([7, 38, read_ahead, ASYNC_READ_BIG_WRITES_AND_MAX_PAGES]);
        version.words([background_limits, MAX_WRITE, 1, MAX_WRITE / 4096]).longs([0; 4])
    }

    pub(super) fn entry(file: Attributes) -> Self {
        Self::default().longs([file.inode, 0, FOREVER, FOREVER, 0]).file(file)
    }

    pub(super) fn attributes(file: Attributes) -> Self {
        Self::default().longs([FOREVER, 0]).file(file)
    }

    pub(super) fn opened(flags: u32) -> Self {
        Self::default().longs([0]).words([flags, 0])
    }

    pub(super) fn written(length: usize) -> Self {
        Self::default().words([u32::try_from(length).expect("FUSE states lengths in 32 bits"), 0])
    }

    pub(super) fn statistics() -> Self {
        Self::default().longs([0; 5]).words([4096, 255, 4096, 0]).longs([0; 3])
    }

    fn file(self, Attributes { inode, size, mode }: Attributes) -> Self {
        self.longs([inode, size, 0, 0, 0, 0]).words([0, 0, 0, mode, 1, 0, 0, 0, 4096, 0])
    }

    fn words<const N: usize>(mut self, values: [u32; N]) -> Self {
        self.0.extend(values.map(u32::to_ne_bytes).as_flattened());
        self
    }

    fn longs<const N: usize>(mut self, values: [u64; N]) -> Self {
        self.0.extend(values.map(u64::to_ne_bytes).as_flattened());
        self
    }
}

/// An open `/dev/fuse`.
pub(super) struct Channel(pub(super) File);

impl Channel {
    /// Errors are ignored, because a reply fails only if nobody waits for it any more.
    pub(super) fn answer(&self, request: u64, outcome: Result<&[u8], Errno>) {
        let _ = match outcome {
            Ok(body) => self.send(0, request, body),
            Err(error) => self.send(-error.raw_os_error(), request, &[]),
        };
    }

    /// Frees the file's page cache. It fails only if the kernel never knew the name.
    pub(super) fn invalidate(&self, name: &str) {
        let length = u32::try_from(name.len()).expect("a name is a number");
        let Reply(notice) = Reply::default().longs([ROOT]).words([length, 0]);
        let _ = self.send(3, 0, &[&notice, name.as_bytes(), &[0]].concat());
    }

    /// Has the kernel resend the requests that a dead daemon took and never answered.
    pub(super) fn resend(&self) -> io::Result<()> {
        self.send(7, 0, &[])
    }

    /// `code` is a negated error number in a reply, and the notification's type in a notification.
    fn send(&self, code: i32, request: u64, body: &[u8]) -> io::Result<()> {
        let length = u32::try_from(16 + body.len()).map_err(io::Error::other)?;
        let Reply(header) = Reply::default().words([length, code.cast_unsigned()]).longs([request]);
        (&self.0).write_vectored(&[IoSlice::new(&header), IoSlice::new(body)]).map(drop)
    }
}
