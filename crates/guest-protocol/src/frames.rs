//! A container's output as frames, in Docker's format: a channel, three zeros, a big-endian length, and the bytes.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt};

pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
/// A failure of the engine, which Docker's clients report as an error and not as output.
pub const FAILURE: u8 = 3;
/// The guest's last frame. A stream that lacks it was cut short. Clients never see it.
pub const END: u8 = 255;
const HEADER: usize = 8;
const MAX_FRAME: usize = 1 << 20;

pub fn encode(channel: u8, bytes: &[u8]) -> Bytes {
    let length = u32::try_from(bytes.len()).expect("frames are small");
    [&[channel, 0, 0, 0], &length.to_be_bytes(), bytes].concat().into()
}

/// Takes the first frame out of `buffer`, if all of it is there.
pub fn decode(buffer: &mut BytesMut) -> io::Result<Option<(u8, Bytes)>> {
    let Some(&[channel, _, _, _, length @ ..]) = buffer.first_chunk::<HEADER>() else { return Ok(None) };
    let length = u32::from_be_bytes(length) as usize;
    if length > MAX_FRAME || ![STDOUT, STDERR, END].contains(&channel) {
        return Err(io::Error::other("the guest sent a malformed frame"));
    }
    if buffer.len() < HEADER + length {
        return Ok(None);
    }
    buffer.advance(HEADER);
    Ok(Some((channel, buffer.split_to(length).freeze())))
}

pub struct Reader<R> {
    source: R,
    buffer: BytesMut,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: BytesMut::new() }
    }

    /// Returns `None` at the last frame, and fails if the stream ends before it.
    pub async fn next(&mut self) -> io::Result<Option<(u8, Bytes)>> {
        loop {
            if let Some(frame) = decode(&mut self.buffer)? {
                return Ok(Some(frame).filter(|(channel, _)| *channel != END));
            }
            self.buffer.reserve(64 << 10);
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}
