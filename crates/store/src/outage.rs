//! What a reader learns when a layer's bytes are not on this host, or cannot be fetched for now.

use std::io::{self, ErrorKind};
use std::sync::Mutex;
use std::time::Instant;

use aenv_sync::lock;
use aenv_types::LayerId;

/// The error of a local read. It names the fetch that is needed, so that the reader queues only behind that one.
#[derive(Clone, Debug, thiserror::Error)]
#[error("a part of the layer {layer} is not on this host")]
pub struct Miss {
    /// `None` if the layer is in the store.
    pub registry: Option<String>,
    pub layer: LayerId,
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

/// Whether a remote store or a registry is unavailable, so that a later attempt may succeed.
pub fn is_outage(error: &io::Error) -> bool {
    error.kind() == ErrorKind::NotConnected || is_refusal(error)
}

/// Whether a remote store has answered that the credentials or the bucket's name are wrong.
pub fn is_refusal(error: &io::Error) -> bool {
    error.kind() == ErrorKind::ConnectionRefused
}

/// Whether an object is missing or corrupt, so that retrying cannot help.
pub fn is_damage(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::NotFound | ErrorKind::InvalidData | ErrorKind::UnexpectedEof)
}

/// An error for which [`is_outage`] holds.
pub fn outage(cause: impl std::fmt::Display) -> io::Error {
    io::Error::new(ErrorKind::NotConnected, cause.to_string())
}

/// Shares a fetch's failure with the threads that waited for it. Otherwise each of them would time out in turn.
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
