//! The data behind an export, and how each kind of export is read and written.
//!
//! The threads that take the kernel's requests are shared, so they make only local attempts, which never wait. They
//! leave the rest to [`crate::workers`]. An attempt can be repeated after an outage, or after `WouldBlock` (no room).

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_layer::{BlockDevice, Reach, Source, Stack};
use aenv_store::{Miss, is_disk_full, is_outage};
use backon::BlockingRetryable;
use rustix::io::Errno;
use tokio::sync::watch;

use crate::budget::{Budget, POLL_INTERVAL};
use crate::lock;
use crate::recovery::RecordFile;

/// How long captures avoid the store after a failed fetch, so that a capture stalls once and not for every page.
const COMPARISON_BACKOFF: Duration = Duration::from_secs(120);
/// A VMM writes only dirty pages, and the scattered ones have nearly all changed. Comparing one would decode a block.
pub(crate) const MIN_COMPARED: usize = 32 << 10;

#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) kind: Kind,
    state: Arc<State>,
}

#[derive(Default)]
struct State {
    /// How many requests have failed for good, and why the last did.
    failures: Mutex<(u64, String)>,
    comparison_failed_at: Mutex<Option<Instant>>,
    /// The bytes that have been read from a disk, and those written to it.
    traffic: Mutex<(u64, u64)>,
    is_closed: watch::Sender<bool>,
    /// Each stalled request holds a clone, so the reference count says whether there are any.
    stalls: Arc<()>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    /// The stack is replaced when an image joins.
    Image(Arc<Mutex<Arc<Stack>>>),
    Disk(Arc<BlockDevice>, Arc<Budget>, Arc<RecordFile>),
    Memory(Arc<Stack>),
    Changes(Arc<BlockDevice>, Arc<Budget>),
}

impl From<Kind> for Content {
    fn from(kind: Kind) -> Self {
        Self { kind, state: Arc::default() }
    }
}

impl Content {
    pub(crate) fn failures(&self) -> (u64, String) {
        lock(&self.state.failures).clone()
    }

    pub(crate) fn traffic(&self) -> (u64, u64) {
        *lock(&self.state.traffic)
    }

    /// Fails the waiting requests and deletes the writable layer. No running VM may be using this content.
    pub(crate) fn close(&self) {
        self.state.is_closed.send_replace(true);
        if let Kind::Disk(device, ..) | Kind::Changes(device, _) = &self.kind {
            device.close();
        }
    }

    pub(crate) async fn closed(&self) {
        let _ = self.state.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    /// The content counts as stalled until this future is dropped.
    pub(crate) async fn stall(&self) -> Infallible {
        let _reference = self.state.stalls.clone();
        std::future::pending().await
    }

    pub(crate) fn is_stalled(&self) -> bool {
        Arc::strong_count(&self.state.stalls) > 1
    }

    pub(crate) fn read(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self.source().read_within(reach, buffer, offset) {
            Err(error) if reach == Reach::Remote && !is_outage(&error) => Err(self.fail("a read", &error)),
            Ok(()) if matches!(self.kind, Kind::Disk(..)) => {
                lock(&self.state.traffic).0 += buffer.len() as u64;
                Ok(())
            }
            outcome => outcome,
        }
    }

    /// After a failure, a part of `data` may have been written.
    pub(crate) fn write(&self, reach: Reach, data: &[u8], offset: u64) -> io::Result<()> {
        self.write_with(reach, data, offset, false).map(|()| lock(&self.state.traffic).1 += data.len() as u64)
    }

    fn write_with(&self, reach: Reach, data: &[u8], offset: u64, must_compare: bool) -> io::Result<()> {
        match &self.kind {
            Kind::Image(_) | Kind::Memory(_) => Err(Errno::ROFS.into()),
            Kind::Disk(device, budget, _) => {
                budget.reserve(data.len() as u64, device.unsealed_bytes())?;
                device.write_within(reach, data, offset).map_err(|error| match error.kind() {
                    _ if is_disk_full(&error) => ErrorKind::WouldBlock.into(),
                    // A guest that writes past its filesystem loses nothing that a snapshot should hold.
                    ErrorKind::FileTooLarge => error,
                    _ if reach == Reach::Local || is_outage(&error) => error,
                    _ => self.fail("a write", &error),
                })
            }
            Kind::Changes(device, budget) => {
                budget.reserve_for_capture(data.len() as u64)?;
                match data.len() {
                    ..MIN_COMPARED if !must_compare => device.write_within(reach, data, offset),
                    _ => self.write_changes(device, reach, data, offset),
                }
            }
        }
    }

    /// Stores those of the pages that differ, which may be few. This blocks the thread until there is room.
    pub(crate) fn write_differing(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.when_there_is_room(|| self.write_with(Reach::Remote, data, offset, true))
    }

    /// Stores pages of a capture as they are. This blocks the thread until there is room.
    pub(crate) fn write_scattered(&self, pieces: &[(u64, &[u8])]) -> io::Result<()> {
        let Kind::Changes(device, budget) = &self.kind else { return Err(Errno::ROFS.into()) };
        self.when_there_is_room(|| {
            budget.reserve_for_capture(pieces.iter().map(|(_, data)| data.len() as u64).sum())?;
            device.write_scattered(pieces)
        })
    }

    fn when_there_is_room(&self, write: impl Fn() -> io::Result<()>) -> io::Result<()> {
        write
            .retry(std::iter::repeat(POLL_INTERVAL))
            .when(|error| error.kind() == ErrorKind::WouldBlock && !*self.state.is_closed.borrow())
            .call()
    }

    /// Records a request that has failed for good. Returns `EIO`, which is what a guest sees whatever the cause.
    pub(crate) fn fail(&self, request: &str, cause: &io::Error) -> io::Error {
        if !*self.state.is_closed.borrow() {
            let failure = format!("{request} failed: {cause}");
            tracing::error!("{failure}");
            if let Kind::Disk(.., record_file) = &self.kind {
                record_file.invalidate();
            }
            let mut failures = lock(&self.state.failures);
            *failures = (failures.0 + 1, failure);
        }
        Errno::IO.into()
    }

    /// Comparing only saves space, so pages whose earlier state cannot be read are stored as they are.
    fn write_changes(&self, device: &BlockDevice, reach: Reach, data: &[u8], offset: u64) -> io::Result<()> {
        let failed_at = *lock(&self.state.comparison_failed_at);
        let may_fetch = failed_at.is_none_or(|time| time.elapsed() > COMPARISON_BACKOFF);
        let reach = if may_fetch { reach } else { Reach::Local };
        match device.write_changes_at(reach, data, offset) {
            Err(error) if reach == Reach::Remote => {
                if is_outage(&error) {
                    *lock(&self.state.comparison_failed_at) = Some(Instant::now());
                }
                device.write_at(data, offset)
            }
            Err(error) if !may_fetch && Miss::within(&error).is_some() => device.write_at(data, offset),
            outcome => outcome,
        }
    }

    fn source(&self) -> Arc<dyn Source> {
        match &self.kind {
            Kind::Image(stack) => lock(stack).clone(),
            Kind::Memory(stack) => stack.clone(),
            Kind::Disk(device, ..) | Kind::Changes(device, _) => device.clone(),
        }
    }
}
