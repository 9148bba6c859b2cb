//! What an export reads and writes.
//!
//! The threads that take the kernel's requests are shared, so they only try what can be done at once. The rest is for
//! [`crate::workers`].

use std::io::{self, ErrorKind};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use aenv_layer::{Reach, Source, Stack, Volume};
use rustix::io::Errno;

use crate::budget::{Budget, POLL_INTERVAL};
use crate::ledger::Ledger;
use crate::{OUTAGE_PATIENCE, lock};

#[derive(Clone)]
pub(crate) struct Content {
    pub(crate) kind: Kind,
    /// How many requests have failed for good, and why the last did.
    failures: Arc<Mutex<(u64, String)>>,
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
        Self { kind, failures: Arc::default() }
    }
}

impl Content {
    pub(crate) fn failures(&self) -> (u64, String) {
        lock(&self.failures).clone()
    }

    /// Says whether it could.
    pub(crate) fn read_at_once(&self, buffer: &mut [u8], offset: u64) -> bool {
        self.source().read_within(Reach::Near, buffer, offset).is_ok()
    }

    /// May wait for the store or a registry.
    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.source().read_at(buffer, offset).map_err(|error| self.fail("a read", &error))
    }

    /// Says whether it could. If not, a part may be written.
    pub(crate) fn write_at_once(&self, data: &[u8], offset: u64) -> bool {
        let length = data.len() as u64;
        match &self.kind {
            Kind::Image(_) | Kind::Memory(_) => false,
            Kind::Disk(volume, budget, _) => {
                budget.reserve_at_once(length, volume.unsealed_bytes())
                    && volume.write_at(data, offset).is_ok()
            }
            Kind::Changes(volume, budget) => {
                budget.reserve_at_once(length, 0)
                    && budget.space.check_for_capture().is_ok()
                    && volume.write_changes_at(Reach::Near, data, offset).is_ok()
            }
        }
    }

    /// May wait for room, and for the store.
    pub(crate) fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        match &self.kind {
            Kind::Image(_) | Kind::Memory(_) => Err(Errno::ROFS.into()),
            Kind::Disk(volume, budget, ledger) => match write_patiently(volume, budget, ledger, data, offset)
            {
                // A guest that writes past its filesystem loses nothing that a snapshot should hold.
                Err(error) if error.kind() != ErrorKind::FileTooLarge => Err(self.fail("a write", &error)),
                outcome => outcome,
            },
            Kind::Changes(volume, budget) => {
                // A capture waits for room but is never refused it, because it is what lets drafts be uploaded.
                let _ = budget.reserve(data.len() as u64, 0, || false);
                budget.space.check_for_capture()?;
                volume.write_changes_at(Reach::Far, data, offset)
            }
        }
    }

    /// Notes a request that has failed for good. Whatever the cause, to a guest it is the device that failed.
    pub(crate) fn fail(&self, request: &str, cause: &io::Error) -> io::Error {
        let failure = format!("{request} failed: {cause}");
        tracing::error!("{failure}");
        if let Kind::Disk(.., ledger) = &self.kind {
            ledger.void();
        }
        let mut failures = lock(&self.failures);
        *failures = (failures.0 + 1, failure);
        Errno::IO.into()
    }

    fn source(&self) -> &dyn Source {
        match &self.kind {
            Kind::Image(stack) | Kind::Memory(stack) => &**stack,
            Kind::Disk(volume, ..) | Kind::Changes(volume, _) => &**volume,
        }
    }
}

/// A full host disk is waited out like any outage, unless the VM is gone.
fn write_patiently(
    volume: &Volume,
    budget: &Budget,
    ledger: &Ledger,
    data: &[u8],
    offset: u64,
) -> io::Result<()> {
    let (began, length, held) = (Instant::now(), data.len() as u64, volume.unsealed_bytes());
    budget.reserve(length, held, || ledger.is_closed())?;
    loop {
        match budget.space.check_for_write(length, held).and_then(|()| volume.write_at(data, offset)) {
            Err(error)
                if matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
                    && began.elapsed() < OUTAGE_PATIENCE
                    && !ledger.is_closed() =>
            {
                std::thread::sleep(POLL_INTERVAL);
            }
            outcome => return outcome,
        }
    }
}
