//! A ring buffer of a process's latest output. Offsets count the bytes of all channels together, from the start.

use std::collections::VecDeque;

use aenv_guest_protocol::process::{Blob, Output};

/// Bounds the memory used for a process that switches channel after every byte.
const MAX_RUNS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Channel {
    Stdout,
    Stderr,
    Pty,
}

pub(super) struct Backlog {
    limit: usize,
    start: u64,
    bytes: VecDeque<u8>,
    /// Where each run of one channel ends.
    runs: VecDeque<(u64, Channel)>,
}

impl Backlog {
    pub(super) fn new(start: u64, limit: usize) -> Self {
        Self { limit, start, bytes: VecDeque::new(), runs: VecDeque::new() }
    }

    pub(super) fn start(&self) -> u64 {
        self.start
    }

    pub(super) fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    pub(super) fn raise_limit(&mut self, by: usize) {
        self.limit += by;
    }

    /// The last `length` bytes, or all that are kept.
    pub(super) fn tail(&self, length: usize) -> Vec<u8> {
        self.bytes.range(self.bytes.len().saturating_sub(length)..).copied().collect()
    }

    pub(super) fn memory_size(&self) -> usize {
        self.bytes.capacity() + self.runs.capacity() * size_of::<(u64, Channel)>()
    }

    /// The offset of the oldest byte that would remain after a push of this length.
    pub(super) fn start_after(&self, length: usize) -> u64 {
        let for_runs = if self.runs.len() == MAX_RUNS { self.runs[0].0 } else { self.start };
        (self.end() + length as u64).saturating_sub(self.limit as u64).max(for_runs)
    }

    /// `bytes` must not be longer than the limit.
    pub(super) fn push(&mut self, channel: Channel, bytes: &[u8]) {
        let start = self.start_after(bytes.len());
        self.bytes.drain(..self.index(start));
        self.start = start;
        while self.runs.pop_front_if(|(end, _)| *end <= start).is_some() {}

        // Reserve by hand, because `VecDeque` would double its capacity past the limit.
        let room = (self.bytes.len() + bytes.len()).next_power_of_two().min(self.limit);
        self.bytes.reserve_exact(room - self.bytes.len());
        self.bytes.extend(bytes);
        self.runs.pop_back_if(|(_, last)| *last == channel);
        self.runs.push_back((self.end(), channel));
    }

    /// Returns up to `max_length` bytes of one channel. `offset` must not be before the start.
    pub(super) fn piece(&self, offset: u64, max_length: usize) -> Option<Output> {
        let (end, channel) = *self.runs.get(self.runs.partition_point(|(end, _)| *end <= offset))?;
        let range = self.index(offset)..self.index(end.min(offset + max_length as u64));
        let (front, back) = self.bytes.as_slices();
        let [in_front, in_back] = [(front, 0), (back, front.len())].map(|(part, at)| {
            let [from, to] = [range.start, range.end].map(|index| index.saturating_sub(at).min(part.len()));
            &part[from..to]
        });
        let blob = Blob([in_front, in_back].concat().into());
        Some(match channel {
            Channel::Stdout => Output::Stdout(blob),
            Channel::Stderr => Output::Stderr(blob),
            Channel::Pty => Output::Pty(blob),
        })
    }

    fn index(&self, offset: u64) -> usize {
        (offset - self.start).try_into().expect("it is within the limit")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each byte, and whether it is of standard error.
    fn replay(backlog: &Backlog) -> Vec<(u8, bool)> {
        let mut bytes = Vec::new();
        while let Some(piece) = backlog.piece(backlog.start() + bytes.len() as u64, 7) {
            bytes.extend(piece.bytes().iter().map(|byte| (*byte, matches!(piece, Output::Stderr(_)))));
        }
        bytes
    }

    #[test]
    fn it_holds_exactly_the_last_bytes_each_with_its_channel() {
        let (mut backlog, mut all) = (Backlog::new(0, 100), Vec::new());
        for step in 0..250u8 {
            let (bytes, is_error) = (Vec::from_iter(step / 2..=step / 2 + step % 37), step % 5 < 2);
            backlog.push(if is_error { Channel::Stderr } else { Channel::Stdout }, &bytes);
            all.extend(bytes.into_iter().map(|byte| (byte, is_error)));
            assert_eq!(replay(&backlog), all[all.len().saturating_sub(100)..]);
            assert_eq!(backlog.end(), all.len() as u64);
        }
        assert!(backlog.bytes.capacity() <= 100);
    }

    #[test]
    fn changes_of_channel_are_bounded_too() {
        let mut backlog = Backlog::new(0, 1 << 20);
        for channel in [Channel::Stdout, Channel::Stderr].into_iter().cycle().take(MAX_RUNS + 5) {
            backlog.push(channel, b"x");
        }
        assert_eq!((backlog.start(), replay(&backlog).len()), (5, MAX_RUNS));
    }
}
