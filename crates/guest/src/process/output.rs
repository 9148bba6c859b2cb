//! A process's output and exit, and their readers. A reader that falls behind slows the process down, so that it misses
//! nothing. With no reader, the oldest output is dropped.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_guest_protocol::keyed::{Ending, Progress};
use aenv_guest_protocol::process::Output;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;

use super::acks::{Acks, Socket};
use super::backlog::{Backlog, Channel};

const PIECE: usize = 32 << 10;
/// Linux lets a process make a pipe this large.
const MAX_PIPE: usize = 1 << 20;
/// These keep a [`Progress`] within what the host accepts.
const MAX_PROGRESS: u64 = 512 << 10;
const MAX_PIECES: usize = 1024;
/// How long a polling client counts as a reader after its last poll.
const LEASE: Duration = Duration::from_secs(10);
/// How long a poll waits for more output. This spares a quick command a second request.
const LINGER: Duration = Duration::from_millis(50);
/// How long to wait for the host to acknowledge the last output sent to a listener that has left.
const ACK_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) struct Transcript(watch::Sender<State>);

struct State {
    backlog: Backlog,
    ending: Option<Ending>,
    /// Output beyond this length is dropped, and counts as an overflow.
    max_length: u64,
    has_overflowed: bool,
    /// The connected listeners, by number.
    listeners: BTreeMap<u64, Cursor>,
    /// The highest offset that was delivered to any listener that has left.
    delivered: u64,
    /// The offset of the last poll, and the end of its lease.
    polled: Option<(u64, Instant)>,
}

struct Cursor {
    /// The offset of the next byte to send, or `None` once the listener has left.
    offset: Option<u64>,
    acks: Acks,
}

impl State {
    fn has_update_from(&self, offset: u64) -> bool {
        self.ending.is_some() || self.backlog.end() > offset
    }

    fn polled(&self) -> Option<u64> {
        self.polled.filter(|(_, until)| *until > Instant::now()).map(|(offset, _)| offset)
    }

    fn has_room(&self, length: usize) -> bool {
        let mut wanted = self.listeners.values().filter_map(|cursor| cursor.offset).chain(self.polled());
        self.ending.is_some()
            || wanted.all(|offset| offset.max(self.backlog.start()) >= self.backlog.start_after(length))
    }
}

impl Transcript {
    pub(super) fn new(backlog: Backlog, max_length: u64) -> Self {
        let state = State {
            backlog,
            ending: None,
            max_length,
            has_overflowed: false,
            listeners: BTreeMap::new(),
            delivered: 0,
            polled: None,
        };
        Self(watch::Sender::new(state))
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.borrow().ending.is_some()
    }

    pub(crate) fn ending(&self) -> Option<Ending> {
        self.0.borrow().ending.clone()
    }

    /// Whether a polling client may come back for more output.
    pub(super) fn is_being_read(&self) -> bool {
        let state = self.0.borrow();
        state.polled().is_some_and(|offset| offset < state.backlog.end())
    }

    pub(crate) fn length(&self) -> u64 {
        self.0.borrow().backlog.end()
    }

    pub(super) fn tail(&self, length: usize) -> Vec<u8> {
        self.0.borrow().backlog.tail(length)
    }

    pub(super) fn has_overflowed(&self) -> bool {
        self.0.borrow().has_overflowed
    }

    pub(super) async fn until_end(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.ending.is_some()).await;
    }

    pub(super) async fn until_overflow(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.has_overflowed).await;
    }

    /// Makes room for all that the pipes can hold, so that a slow reader loses nothing that a killed process has printed.
    pub(super) fn make_room(&self) {
        self.0.send_modify(|state| state.backlog.raise_limit(2 * (MAX_PIPE + PIECE)));
    }

    pub(super) fn memory_size(&self) -> usize {
        self.0.borrow().backlog.memory_size()
    }

    pub(crate) fn end(&self, ending: Ending) {
        self.0.send_modify(|state| state.ending = Some(ending));
    }

    /// Copies `source` into the backlog until it ends, or up to what has been written to it at `cutoff`.
    pub(super) async fn record(self, mut source: Receiver, channel: Channel, cutoff: CancellationToken) {
        let mut chunk = Vec::with_capacity(PIECE);
        while let Some(read) = cutoff.run_until_cancelled(source.read_buf(&mut chunk)).await {
            let Ok(1..) = read else { return };
            self.push(channel, &mut chunk).await;
        }
        let waiting = rustix::io::ioctl_fionread(&source).unwrap_or(0);
        let mut rest = (&mut source).take(waiting);
        while let Ok(1..) = rest.read_buf(&mut chunk).await {
            self.push(channel, &mut chunk).await;
        }
        // A descendant still has the pipe. Closing it would kill that process at its next write.
        tokio::spawn(async move { tokio::io::copy(&mut source, &mut tokio::io::sink()).await });
    }

    /// Empties `chunk` into the backlog, once its readers leave room.
    async fn push(&self, channel: Channel, chunk: &mut Vec<u8>) {
        let mut changes = self.0.subscribe();
        while !changes.borrow_and_update().has_room(chunk.len()) {
            // A lease expires without a notification, so check again from time to time.
            let _ = timeout(LEASE / 10, changes.changed()).await;
        }
        if !self.has_ended() {
            self.0.send_modify(|state| {
                let room = usize::try_from(state.max_length - state.backlog.end()).unwrap_or(usize::MAX);
                state.has_overflowed |= chunk.len() > room;
                state.backlog.push(channel, &chunk[..chunk.len().min(room)]);
            });
        }
        chunk.clear();
    }

    /// The offset up to which the output has reached some listener.
    pub(super) fn delivered(&self) -> u64 {
        self.change(|state| {
            state.listeners.values_mut().map(|it| it.acks.confirmed()).fold(state.delivered, u64::max)
        })
    }

    /// Adds a listener at `offset`. Also returns how many bytes from there on are no longer kept.
    pub(crate) fn listen(&self, offset: u64, socket: Socket) -> (Listener, u64) {
        self.change(|state| {
            let number = state.listeners.last_key_value().map_or(0, |(last, _)| last + 1);
            let start = offset.max(state.backlog.start());
            let cursor = Cursor { offset: Some(start), acks: Acks::new(socket, offset) };
            state.listeners.insert(number, cursor);
            (Listener { transcript: self.clone(), number }, start - offset)
        })
    }

    /// Waits up to `max_wait` for new output or for the exit.
    pub(super) async fn poll(&self, offset: u64, max_wait: Duration) -> Progress {
        let hold = || self.0.send_modify(|state| state.polled = Some((offset, Instant::now() + LEASE)));
        hold();
        self.until(Instant::now() + max_wait, |state| state.has_update_from(offset)).await;
        hold();
        let plenty = offset.saturating_add(MAX_PROGRESS);
        self.until(Instant::now() + LINGER, |state| state.has_update_from(plenty)).await;

        let State { backlog, ending, .. } = &*self.0.borrow();
        let start = offset.max(backlog.start());
        let mut output = Vec::new();
        let mut next = start;
        while next - start < MAX_PROGRESS
            && output.len() < MAX_PIECES
            && let Some(piece) = backlog.piece(next, PIECE)
        {
            next += piece.bytes().len() as u64;
            output.push(piece);
        }
        let ending = ending.clone().filter(|_| next >= backlog.end());
        Progress { dropped: start - offset, output, ending, results: None }
    }

    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let mut outcome = None;
        self.0.send_modify(|state| outcome = Some(change(state)));
        outcome.expect("it has just run")
    }

    async fn until(&self, deadline: Instant, condition: impl FnMut(&State) -> bool) {
        let _ = timeout_at(deadline, self.0.subscribe().wait_for(condition)).await;
    }
}

pub(crate) struct Listener {
    transcript: Transcript,
    number: u64,
}

pub(crate) enum Next {
    Output(Output),
    Ending(Ending),
}

impl Listener {
    /// Returns `None` if nothing happens within `max_wait`.
    pub(crate) async fn next(&self, max_wait: Duration) -> Option<Next> {
        let Transcript(shared) = &self.transcript;
        let offset = self.with_cursor(|cursor| cursor.offset)?;
        let _ = timeout(max_wait, shared.subscribe().wait_for(|state| state.has_update_from(offset))).await;
        let Some(piece) = shared.borrow().backlog.piece(offset, PIECE) else {
            return shared.borrow().ending.clone().map(Next::Ending);
        };
        self.with_cursor(|cursor| cursor.offset = Some(offset + piece.bytes().len() as u64));
        Some(Next::Output(piece))
    }

    /// Must be called for every chunk of the listener's response.
    pub(super) fn note_sent(&self, length: usize) {
        self.with_cursor(|cursor| {
            cursor.offset.into_iter().for_each(|offset| cursor.acks.note(length, offset))
        });
    }

    fn with_cursor<T>(&self, change: impl FnOnce(&mut Cursor) -> T) -> T {
        self.transcript
            .change(|state| change(state.listeners.get_mut(&self.number).expect("it outlasts this")))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let has_all = self.with_cursor(|cursor| cursor.offset.take() == Some(cursor.acks.confirmed()));
        let transcript = self.transcript.clone();
        let number = self.number;
        tokio::spawn(async move {
            if !has_all {
                tokio::time::sleep(ACK_TIMEOUT).await;
            }
            transcript.change(|state| {
                let confirmed = state.listeners.remove(&number).map(|mut cursor| cursor.acks.confirmed());
                state.delivered = state.delivered.max(confirmed.unwrap_or(0));
            });
        });
    }
}
