//! Where snapshots live: immutable objects under their IDs, and the manifest that ties them together.
//!
//! ```text
//! capture, import ──▶ staging ──upload──▶ bucket ──ranges──▶ cache ──▶ guests
//! ```
//!
//! Nothing goes up until a [`GcRoot`] or a [`Conversion`] needs it, and nothing stays once none does. Calls block.

mod adoption;
mod backlog;
mod bucket;
mod cache;
mod check;
mod collect;
mod conversion;
mod document;
mod hold;
mod layers;
mod lazy;
mod metadata_cache;
mod outage;
mod references;
mod reserve;
mod runner;
mod size;
mod staging;
mod store;
mod trace;
mod transfer;
mod upload;

pub use adoption::{Adoption, Answer};
pub use bucket::Piece;
pub use cache::{Cache, CacheReport};
pub use check::Findings;
pub use collect::Collected;
pub use conversion::Conversion;
pub use layers::{LayerFile, Layers, Neighbours};
pub use lazy::{Origin, SEGMENT};
pub use outage::{Miss, outage};
pub use reserve::{Ballast, DiskSpace, free_bytes, is_disk_full, preallocate};
pub use runner::{Runner, in_parallel, install_tls, tls_provider};
pub use staging::allocated_bytes;
pub use store::{Shelf, Store};
pub use upload::Uploader;

fn about(what: impl std::fmt::Display, error: &std::io::Error) -> std::io::Error {
    std::io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// Whether a far store has failed to answer as it should, which may pass.
pub fn is_outage(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::NotConnected || is_refusal(error)
}

/// Whether a far store has answered that the credentials or the bucket's name are wrong.
pub fn is_refusal(error: &std::io::Error) -> bool {
    error.kind() == std::io::ErrorKind::ConnectionRefused
}

/// Whether an object is missing or corrupt, which no waiting will mend.
pub fn is_damage(error: &std::io::Error) -> bool {
    use std::io::ErrorKind::{InvalidData, NotFound, UnexpectedEof};
    matches!(error.kind(), NotFound | InvalidData | UnexpectedEof)
}

/// Turns "not found" into `None`.
fn found<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// A length that is bounded by a buffer already in memory.
fn in_memory(length: u64) -> usize {
    usize::try_from(length).expect("the length lies within a buffer")
}
