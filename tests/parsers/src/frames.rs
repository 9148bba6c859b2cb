//! Connect's frames. The first byte is the size of the pieces in which the rest arrives.

use aenv_guest_protocol::connect::{Code, Decoder, End, Error, Frame, MAX_MESSAGE};
use aenv_guest_protocol::process::{Blob, Event, Exit, Input, Output, Report, Selector, StreamInput};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{memory, seed};

pub fn check(input: &[u8]) -> bool {
    let Some((piece, wire)) = input.split_first() else { return false };
    let piece = usize::from(*piece) + 1;
    agree::<Report>(wire, piece) | agree::<StreamInput>(wire, piece)
}

fn agree<T: Serialize + DeserializeOwned>(wire: &[u8], piece: usize) -> bool {
    let (frames, is_refused) = memory::within(4096 + 16 * wire.len(), || decode::<T>(wire, piece));
    assert_eq!((frames.clone(), is_refused), model::<T>(wire));
    assert_eq!(decode::<T>(&frames.concat(), usize::MAX), (frames.clone(), false));
    !is_refused && !frames.is_empty()
}

/// The frames, encoded again, and whether an error followed them.
fn decode<T: Serialize + DeserializeOwned>(wire: &[u8], piece: usize) -> (Vec<Vec<u8>>, bool) {
    let (mut decoder, mut frames) = (Decoder::default(), Vec::new());
    for piece in wire.chunks(piece) {
        decoder.feed(piece);
        while let Some(frame) = decoder.take::<T>().transpose() {
            let Ok(frame) = frame else { return (frames, true) };
            frames.push(frame.encode().to_vec());
        }
    }
    (frames, false)
}

/// The same, from the whole stream at once.
fn model<T: Serialize + DeserializeOwned>(mut wire: &[u8]) -> (Vec<Vec<u8>>, bool) {
    let mut frames = Vec::new();
    while let [flags, a, b, c, d, rest @ ..] = wire {
        let length = u32::from_be_bytes([*a, *b, *c, *d]) as usize;
        let Some((body, rest)) = rest.split_at_checked(length) else {
            return (frames, length > MAX_MESSAGE);
        };
        let body = match flags & 2 {
            0 => serde_json::from_slice::<T>(body).and_then(|message| serde_json::to_vec(&message)),
            _ => serde_json::from_slice::<End>(body).and_then(|end| serde_json::to_vec(&end)),
        };
        let Ok(body) = body else { return (frames, true) };
        frames.push([&[flags & 2][..], &u32::try_from(body.len()).unwrap().to_be_bytes(), &body].concat());
        wire = rest;
    }
    (frames, false)
}

pub fn seeds() -> Vec<Vec<u8>> {
    fn stream<T: Serialize>(messages: impl IntoIterator<Item = T>, error: Option<Error>) -> Vec<u8> {
        let frames =
            messages.into_iter().map(Frame::Message).chain([Frame::End(End { error, results: None })]);
        frames.flat_map(|frame| frame.encode()).collect()
    }
    let blob = || Blob(b"hello\xFF\n"[..].into());
    let events = [
        Event::Start { pid: 7 },
        Event::Data(Output::Stdout(blob())),
        Event::Keepalive {},
        Event::End(Exit::with_code(3)),
    ];
    let inputs = [
        StreamInput::Start { process: Selector::Tag("shell".into()) },
        StreamInput::Data { input: Input::Pty(blob()) },
    ];
    let error = Error { code: Code::NotFound, message: "no \"such\" process".into() };
    vec![
        seed(0, stream(events.map(|event| Report { event }), None)),
        seed(6, stream(inputs, None)),
        seed(255, stream::<Report>([], Some(error))),
    ]
}
