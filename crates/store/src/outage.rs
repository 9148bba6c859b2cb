//! What a reader learns when a layer's bytes are not on this host, or cannot be fetched for now.

use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::time::Instant;

use aenv_sync::lock;
use aenv_types::Id;

use crate::is_outage;

/// Why a near read failed. It names what a far read would wait for, so that readers can queue for that alone.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a part of the layer {layer} is not on this host")]
pub struct Miss {
    /// With none, the layer is in the store.
    pub registry: Option<String>,
    pub layer: Id,
    pub chunk: u64,
}

impl Miss {
    pub fn within(error: &io::Error) -> Option<&Self> {
        error.get_ref()?.downcast_ref()
    }
}

impl From<Miss> for io::Error {
    fn from(miss: Miss) -> Self {
        Self::new(ErrorKind::WouldBlock, miss)
    }
}

/// An error for which [`is_outage`] holds.
pub fn outage(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::NotConnected, cause.to_string())
}

/// Lets the threads that waited for another's fetch share its failure. Otherwise each would stall in its turn.
#[derive(Default)]
pub(crate) struct LastOutage(Mutex<Option<(Instant, String)>>);

impl LastOutage {
    pub(crate) fn note(&self, error: &io::Error) {
        if is_outage(error) {
            *lock(&self.0) = Some((Instant::now(), error.to_string()));
        }
    }

    /// Fails if an outage has been noted after `time`.
    pub(crate) fn check_since(&self, time: Instant) -> io::Result<()> {
        match &*lock(&self.0) {
            Some((noted, cause)) if *noted > time => Err(outage(cause)),
            _ => Ok(()),
        }
    }
}
