//! What an export reads and writes.
//!
//! The threads that take the kernel's requests are shared, so they only make near attempts, which never wait. The rest
//! is for [`crate::workers`]. An attempt that meets an outage, or finds no room and says `WouldBlock`, can be repeated.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_layer::{Reach, Source, Stack, Volume};
use aenv_store::{Miss, is_disk_full, is_outage};
use rustix::io::Errno;
use tokio::sync::watch;

use crate::budget::{Budget, POLL_INTERVAL};
use crate::ledger::Ledger;
use crate::lock;

/// How long a capture does without the store after a fetch has failed, so that it meets one stall and not thousands.
const COMPARISON_BACKOFF: Duration = Duration::from_secs(120);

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
    is_closed: watch::Sender<bool>,
    /// Each request that has waited for long holds a reference.
    stalls: Arc<()>,
}

#[derive(Clone)]
pub(crate) enum Kind {
    Image(Arc<Stack>),
    Disk(Arc<Volume>, Arc<Budget>, Arc<Ledger>),
    Memory(Arc<Stack>),
    Changes(Arc<Volume>, Arc<Budget>),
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

    /// Fails the requests that wait, and frees the draft. No VM that still runs may be using it.
    pub(crate) fn close(&self) {
        self.state.is_closed.send_replace(true);
        if let Kind::Disk(volume, ..) | Kind::Changes(volume, _) = &self.kind {
            volume.close();
        }
    }

    pub(crate) async fn closed(&self) {
        let _ = self.state.is_closed.subscribe().wait_for(|is_closed| *is_closed).await;
    }

    /// It counts as stalled until this future is dropped.
    pub(crate) async fn stall(&self) -> Infallible {
        let _reference = self.state.stalls.clone();
        std::future::pending().await
    }

    pub(crate) fn is_stalled(&self) -> bool {
        Arc::strong_count(&self.state.stalls) > 1
    }

    pub(crate) fn read(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match self.source().read_within(reach, buffer, offset) {
            Err(error) if reach == Reach::Far && !is_outage(&error) => Err(self.fail("a read", &error)),
            outcome => outcome,
        }
    }

    /// After a failure a part may be written.
    pub(crate) fn write(&self, reach: Reach, data: &[u8], offset: u64) -> io::Result<()> {
        match &self.kind {
            Kind::Image(_) | Kind::Memory(_) => Err(Errno::ROFS.into()),
            Kind::Disk(volume, budget, _) => {
                budget.reserve(data.len() as u64, volume.unsealed_bytes())?;
                volume.write_within(reach, data, offset).map_err(|error| match error.kind() {
                    _ if is_disk_full(&error) => ErrorKind::WouldBlock.into(),
                    // A guest that writes past its filesystem loses nothing that a snapshot should hold.
                    ErrorKind::FileTooLarge => error,
                    _ if reach == Reach::Near || is_outage(&error) => error,
                    _ => self.fail("a write", &error),
                })
            }
            Kind::Changes(volume, budget) => {
                budget.reserve_for_capture(data.len() as u64)?;
                self.write_changes(volume, reach, data, offset)
            }
        }
    }

    /// For a caller that has a thread of its own to wait in.
    pub(crate) fn write_blocking(&self, data: &[u8], offset: u64) -> io::Result<()> {
        loop {
            match self.write(Reach::Far, data, offset) {
                Err(error) if error.kind() == ErrorKind::WouldBlock && !*self.state.is_closed.borrow() => {
                    std::thread::sleep(POLL_INTERVAL);
                }
                outcome => return outcome,
            }
        }
    }

    /// Notes a request that has failed for good. Whatever the cause, to a guest it is the device that failed.
    pub(crate) fn fail(&self, request: &str, cause: &io::Error) -> io::Error {
        if !*self.state.is_closed.borrow() {
            let failure = format!("{request} failed: {cause}");
            tracing::error!("{failure}");
            if let Kind::Disk(.., ledger) = &self.kind {
                ledger.void();
            }
            let mut failures = lock(&self.state.failures);
            *failures = (failures.0 + 1, failure);
        }
        Errno::IO.into()
    }

    /// Comparing only saves space, so pages whose earlier state cannot be read are stored as they are.
    fn write_changes(&self, volume: &Volume, reach: Reach, data: &[u8], offset: u64) -> io::Result<()> {
        let failed_at = *lock(&self.state.comparison_failed_at);
        let may_fetch = failed_at.is_none_or(|time| time.elapsed() > COMPARISON_BACKOFF);
        let reach = if may_fetch { reach } else { Reach::Near };
        match volume.write_changes_at(reach, data, offset) {
            Err(error) if reach == Reach::Far => {
                if is_outage(&error) {
                    *lock(&self.state.comparison_failed_at) = Some(Instant::now());
                }
                volume.write_at(data, offset)
            }
            Err(error) if !may_fetch && Miss::within(&error).is_some() => volume.write_at(data, offset),
            outcome => outcome,
        }
    }

    fn source(&self) -> &dyn Source {
        match &self.kind {
            Kind::Image(stack) | Kind::Memory(stack) => &**stack,
            Kind::Disk(volume, ..) | Kind::Changes(volume, _) => &**volume,
        }
    }
}
