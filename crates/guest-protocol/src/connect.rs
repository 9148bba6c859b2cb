//! The Connect protocol with JSON bodies, which is how E2B's clients call the agent.

use std::io;

use bytes::{Bytes, BytesMut};
use serde::{Deserialize, Serialize};

use crate::results::Results;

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
    Unavailable,
    Unimplemented,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Error {
    pub code: Code,
    pub message: String,
}

/// The last frame of a response stream.
#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct End {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
    /// This is for the host, which takes it out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub results: Option<Results>,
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
        Ok(match self.take_encoded()? {
            Some(Frame::Message(frame)) => Some(Frame::Message(serde_json::from_slice(&frame[5..])?)),
            Some(Frame::End(end)) => Some(Frame::End(end)),
            None => None,
        })
    }

    /// Like [`Self::take`], but a message stays the frame that it came as, to be passed on.
    pub fn take_encoded(&mut self) -> io::Result<Option<Frame<Bytes>>> {
        let Some(&[flags, length @ ..]) = self.pending.first_chunk::<5>() else { return Ok(None) };
        let length = u32::from_be_bytes(length) as usize;
        if length > MAX_MESSAGE {
            let message = format!("a message of {length} bytes exceeds the limit, {MAX_MESSAGE}");
            return Err(io::Error::other(message));
        }
        if self.pending.len() < 5 + length {
            return Ok(None);
        }
        let frame = self.pending.split_to(5 + length).freeze();
        Ok(Some(match flags & END_OF_STREAM {
            0 => Frame::Message(frame),
            _ => Frame::End(serde_json::from_slice(&frame[5..])?),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_arriving_byte_by_byte() {
        let frames = [Frame::Message("hi".to_owned()), Frame::End(End::default())];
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
