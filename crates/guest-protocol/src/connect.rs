//! The Connect protocol with JSON bodies, which is how E2B's clients call the agent.

use std::io;

use bytes::{Buf, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

pub const STREAM_CONTENT_TYPE: &str = "application/connect+json";
pub const MAX_MESSAGE: usize = 16 << 20;
const END_OF_STREAM: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    AlreadyExists,
    DeadlineExceeded,
    FailedPrecondition,
    Internal,
    InvalidArgument,
    NotFound,
    PermissionDenied,
    ResourceExhausted,
    Unauthenticated,
    Unimplemented,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

/// The last frame of a response stream.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct End {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

#[derive(Debug, PartialEq)]
pub enum Frame<T> {
    Message(T),
    End(End),
}

impl<T: Serialize> Frame<T> {
    pub fn encode(&self) -> Bytes {
        let mut bytes = vec![0; 5];
        match self {
            Self::Message(message) => serde_json::to_writer(&mut bytes, message),
            Self::End(end) => {
                bytes[0] = END_OF_STREAM;
                serde_json::to_writer(&mut bytes, end)
            }
        }
        .expect("messages are plain data");
        let length = u32::try_from(bytes.len() - 5).expect("messages are small");
        bytes[1..5].copy_from_slice(&length.to_be_bytes());
        bytes.into()
    }
}

/// Decodes frames from a byte stream that may be split anywhere.
#[derive(Default)]
pub struct Decoder {
    pending: BytesMut,
}

impl Decoder {
    pub fn feed(&mut self, bytes: &[u8]) {
        self.pending.extend_from_slice(bytes);
    }

    /// The next frame, once all of it has been fed.
    pub fn take<T: serde::de::DeserializeOwned>(&mut self) -> io::Result<Option<Frame<T>>> {
        let Some(&[flags, length @ ..]) = self.pending.first_chunk::<5>() else { return Ok(None) };
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_MESSAGE {
            let message = format!("a message of {length} bytes exceeds the limit, {MAX_MESSAGE}");
            return Err(io::Error::other(message));
        }
        let Some(body) = self.pending.get(5..5 + length) else { return Ok(None) };
        let frame = match flags & END_OF_STREAM {
            0 => Frame::Message(serde_json::from_slice(body)?),
            _ => Frame::End(serde_json::from_slice(body)?),
        };
        self.pending.advance(5 + length);
        Ok(Some(frame))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_arriving_byte_by_byte() {
        let frames = [Frame::Message("hi".to_owned()), Frame::End(End { error: None })];
        let wire: Vec<u8> = frames.iter().flat_map(Frame::encode).collect();
        assert_eq!(wire, b"\0\0\0\0\x04\"hi\"\x02\0\0\0\x02{}");

        let mut decoder = Decoder::default();
        let decode = |byte: &u8| {
            decoder.feed(&[*byte]);
            decoder.take().unwrap()
        };
        assert_eq!(wire.iter().filter_map(decode).collect::<Vec<_>>(), frames);
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_header() {
        let mut decoder = Decoder::default();
        decoder.feed(&[0, 0xFF, 0, 0, 0]);
        assert!(decoder.take::<String>().is_err());
    }
}
