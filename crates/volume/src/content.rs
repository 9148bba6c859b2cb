//! What an export reads and writes.
//!
//! The threads that take the kernel's requests are shared, so they only try what can be done at once. The rest is for
//! [`crate::workers`].

use std::io;
use std::sync::Arc;

use aenv_layer::{Reach, Source, Stack, Volume};
use rustix::io::Errno;

use crate::budget::Budget;

#[derive(Clone)]
pub(crate) enum Content {
    Image(Arc<Stack>),
    Disk(Arc<Volume>, Arc<Budget>),
    Memory(Arc<Stack>),
    Changes(Arc<Volume>, Arc<Budget>),
}

impl Content {
    /// Says whether it could.
    pub(crate) fn read_at_once(&self, buffer: &mut [u8], offset: u64) -> bool {
        self.source().read_within(Reach::Near, buffer, offset).is_ok()
    }

    /// May wait for the store or a registry.
    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.source()
            .read_at(buffer, offset)
            .inspect_err(|error| tracing::error!("a read failed: {error}"))
            // Whatever the cause, to a guest it is the device that failed.
            .map_err(|_| Errno::IO.into())
    }

    /// Says whether it could. If not, a part may be written.
    pub(crate) fn write_at_once(&self, data: &[u8], offset: u64) -> bool {
        let length = data.len() as u64;
        match self {
            Self::Image(_) | Self::Memory(_) => false,
            Self::Disk(volume, budget) => {
                budget.reserve_at_once(length) && volume.write_at(data, offset).is_ok()
            }
            Self::Changes(volume, budget) => {
                budget.reserve_at_once(length) && volume.write_changes_at(Reach::Near, data, offset).is_ok()
            }
        }
    }

    /// May wait for uploads to make room, and for the store.
    pub(crate) fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        match self {
            Self::Image(_) | Self::Memory(_) => Err(Errno::ROFS.into()),
            Self::Disk(volume, budget) => {
                budget.reserve(data.len() as u64).map_err(|_| Errno::NOSPC)?;
                volume.write_at(data, offset)
            }
            Self::Changes(volume, budget) => {
                // A capture waits for room but is never refused it, because it is what lets drafts be uploaded.
                let _ = budget.reserve(data.len() as u64);
                volume.write_changes_at(Reach::Far, data, offset)
            }
        }
    }

    fn source(&self) -> &dyn Source {
        match self {
            Self::Image(stack) | Self::Memory(stack) => &**stack,
            Self::Disk(volume, _) | Self::Changes(volume, _) => &**volume,
        }
    }
}
