//! A container's output as frames, in Docker's format: a channel, three zeros, a big-endian length, and the bytes.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

pub const STDOUT: u8 = 1;
pub const STDERR: u8 = 2;
/// A failure of the engine, which Docker's clients report as an error and not as output.
pub const FAILURE: u8 = 3;
/// The last frame. A stream that lacks it was cut short. Clients never see it. After an exec it holds
/// the [results](crate::results).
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
    if length > MAX_FRAME || ![STDOUT, STDERR, FAILURE, END].contains(&channel) {
        return Err(io::Error::other("a frame is malformed"));
    }
    if buffer.len() < HEADER + length {
        return Ok(None);
    }
    buffer.advance(HEADER);
    Ok(Some((channel, buffer.split_to(length).freeze())))
}

/// Sends all of `source` as frames, and then the last frame. A failure to read counts as the end.
pub async fn copy_to(
    mut source: impl AsyncRead + Unpin,
    mut frames: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut buffer = Vec::with_capacity(32 << 10);
    while let Ok(1..) = source.read_buf(&mut buffer).await {
        frames.write_all(&encode(STDOUT, &buffer)).await?;
        frames.flush().await?;
        buffer.clear();
    }
    frames.write_all(&encode(END, &[])).await?;
    frames.flush().await
}

/// The reverse of [`copy_to`].
pub async fn copy_from(
    frames: impl AsyncRead + Unpin,
    mut destination: impl AsyncWrite + Unpin,
) -> io::Result<()> {
    let mut frames = Reader::new(frames);
    while let Some((_, bytes)) = frames.next().await? {
        destination.write_all(&bytes).await?;
    }
    Ok(())
}

pub struct Reader<R> {
    source: R,
    buffer: BytesMut,
    /// The content of the last frame, once that has come.
    pub trailer: Bytes,
}

impl<R: AsyncRead + Unpin> Reader<R> {
    pub fn new(source: R) -> Self {
        Self { source, buffer: BytesMut::new(), trailer: Bytes::new() }
    }

    /// Returns `None` at the last frame, and fails if the stream ends before it.
    pub async fn next(&mut self) -> io::Result<Option<(u8, Bytes)>> {
        loop {
            match decode(&mut self.buffer)? {
                Some((END, trailer)) => {
                    self.trailer = trailer;
                    return Ok(None);
                }
                Some(frame) => return Ok(Some(frame)),
                None => {}
            }
            self.buffer.reserve(64 << 10);
            if self.source.read_buf(&mut self.buffer).await? == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
        }
    }
}
