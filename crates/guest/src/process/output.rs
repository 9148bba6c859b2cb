//! A process's output and its ending, and who reads them. A reader that falls behind slows the process down, so that it
//! misses nothing. With no reader, the oldest output is dropped.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_guest_protocol::keyed::{Ending, Progress};
use aenv_guest_protocol::process::Output;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe::Receiver;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use super::backlog::{Backlog, Channel};
use super::receipts::{Link, Receipts};

const PIECE: usize = 32 << 10;
/// These keep a [`Progress`] within what the host accepts.
const MAX_PROGRESS: u64 = 512 << 10;
const MAX_PIECES: usize = 1024;
/// How long one who polls counts as a reader.
const LEASE: Duration = Duration::from_secs(10);
/// For more to come, which spares a quick command a second request.
const LINGERING: Duration = Duration::from_millis(50);
/// For the acknowledgement of what a listener was sent last.
const RECEIPT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(super) struct Transcript(Arc<watch::Sender<State>>);

struct State {
    backlog: Backlog,
    ending: Option<Ending>,
    /// By number.
    listeners: BTreeMap<u64, Place>,
    /// The furthest that any listener which is no longer here has got.
    delivered: u64,
    /// The offset of the last poll, and the end of its lease.
    polled: Option<(u64, Instant)>,
}

struct Place {
    /// Of what it is to get next, unless it has gone.
    offset: Option<u64>,
    receipts: Receipts,
}

impl State {
    fn has_news_from(&self, offset: u64) -> bool {
        self.ending.is_some() || self.backlog.end() > offset
    }

    fn polled(&self) -> Option<u64> {
        self.polled.filter(|(_, until)| *until > Instant::now()).map(|(offset, _)| offset)
    }

    fn has_room(&self, length: usize) -> bool {
        let mut wanted = self.listeners.values().filter_map(|place| place.offset).chain(self.polled());
        self.ending.is_some()
            || wanted.all(|offset| offset.max(self.backlog.start()) >= self.backlog.start_after(length))
    }
}

impl Transcript {
    pub(super) fn new(backlog: Backlog) -> Self {
        let state = State { backlog, ending: None, listeners: BTreeMap::new(), delivered: 0, polled: None };
        Self(Arc::new(watch::Sender::new(state)))
    }

    pub(super) fn has_ended(&self) -> bool {
        self.0.borrow().ending.is_some()
    }

    /// Whether one who polls may be back for more.
    pub(super) fn is_being_read(&self) -> bool {
        let state = self.0.borrow();
        state.polled().is_some_and(|offset| offset < state.backlog.end())
    }

    pub(super) fn length(&self) -> u64 {
        self.0.borrow().backlog.end()
    }

    pub(super) fn weight(&self) -> usize {
        self.0.borrow().backlog.weight()
    }

    pub(super) fn end(&self, ending: Ending) {
        self.0.send_modify(|state| state.ending = Some(ending));
    }

    /// What a descendant writes after the ending is read and dropped.
    pub(super) async fn record(self, mut source: Receiver, channel: Channel) {
        let (mut chunk, mut changes) = (Vec::with_capacity(PIECE), self.0.subscribe());
        while let Ok(length @ 1..) = source.read_buf(&mut chunk).await {
            while !changes.borrow_and_update().has_room(length) {
                // A lease ends without a change.
                let _ = timeout(LEASE / 10, changes.changed()).await;
            }
            if !self.has_ended() {
                self.0.send_modify(|state| state.backlog.push(channel, &chunk));
            }
            chunk.clear();
        }
    }

    /// The offset up to which some listener has had it.
    pub(super) fn delivered(&self) -> u64 {
        self.change(|state| {
            state.listeners.values_mut().map(|it| it.receipts.confirmed()).fold(state.delivered, u64::max)
        })
    }

    /// From `offset` on. Also gives how many bytes from there are no longer kept.
    pub(super) fn listen(&self, offset: u64, link: Link) -> (Listener, u64) {
        self.change(|state| {
            let number = state.listeners.last_key_value().map_or(0, |(last, _)| last + 1);
            let start = offset.max(state.backlog.start());
            state
                .listeners
                .insert(number, Place { offset: Some(start), receipts: Receipts::new(link, offset) });
            (Listener { transcript: self.clone(), number }, start - offset)
        })
    }

    /// Waits up to `patience` for news.
    pub(super) async fn poll(&self, offset: u64, patience: Duration) -> Progress {
        let hold = || self.0.send_modify(|state| state.polled = Some((offset, Instant::now() + LEASE)));
        hold();
        self.until(Instant::now() + patience, |state| state.has_news_from(offset)).await;
        hold();
        let plenty = offset.saturating_add(MAX_PROGRESS);
        self.until(Instant::now() + LINGERING, |state| state.has_news_from(plenty)).await;

        let State { backlog, ending, .. } = &*self.0.borrow();
        let (start, mut output) = (offset.max(backlog.start()), Vec::new());
        let mut next = start;
        while next - start < MAX_PROGRESS
            && output.len() < MAX_PIECES
            && let Some(piece) = backlog.piece(next, PIECE)
        {
            next += piece.bytes().len() as u64;
            output.push(piece);
        }
        Progress { dropped: start - offset, output, ending: ending.clone().filter(|_| next >= backlog.end()) }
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

pub(super) struct Listener {
    transcript: Transcript,
    number: u64,
}

pub(super) enum News {
    Output(Output),
    Ending(Ending),
}

impl Listener {
    /// Unless there is none for this long.
    pub(super) async fn next(&self, patience: Duration) -> Option<News> {
        let (Transcript(shared), offset) = (&self.transcript, self.with_place(|place| place.offset)?);
        let _ = timeout(patience, shared.subscribe().wait_for(|state| state.has_news_from(offset))).await;
        let Some(piece) = shared.borrow().backlog.piece(offset, PIECE) else {
            return shared.borrow().ending.clone().map(News::Ending);
        };
        self.with_place(|place| place.offset = Some(offset + piece.bytes().len() as u64));
        Some(News::Output(piece))
    }

    /// Must be told of every chunk of its response.
    pub(super) fn note_sent(&self, length: usize) {
        self.with_place(|place| {
            place.offset.into_iter().for_each(|offset| place.receipts.note(length, offset))
        });
    }

    fn with_place<T>(&self, change: impl FnOnce(&mut Place) -> T) -> T {
        self.transcript
            .change(|state| change(state.listeners.get_mut(&self.number).expect("it outlasts this")))
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        let has_all = self.with_place(|place| place.offset.take() == Some(place.receipts.confirmed()));
        let (transcript, number) = (self.transcript.clone(), self.number);
        tokio::spawn(async move {
            if !has_all {
                tokio::time::sleep(RECEIPT_TIMEOUT).await;
            }
            transcript.change(|state| {
                let confirmed = state.listeners.remove(&number).map(|mut place| place.receipts.confirmed());
                state.delivered = state.delivered.max(confirmed.unwrap_or(0));
            });
        });
    }
}
