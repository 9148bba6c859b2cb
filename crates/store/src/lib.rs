//! Where snapshots live: immutable objects under their IDs, and the manifest that ties them together.
//!
//! ```text
//! capture, import ──▶ staging ──upload──▶ bucket ──ranges──▶ cache ──▶ guests
//! ```
//!
//! Nothing goes up until a [`Root`] or a [`Conversion`] needs it, and nothing stays once none does. Calls block.

mod adoption;
mod backlog;
mod bucket;
mod cache;
mod check;
mod collect;
mod document;
mod fair;
mod hold;
mod id;
mod in_use;
mod layers;
mod lazy;
mod manifest;
mod metadata_cache;
mod outage;
mod platform;
mod reserve;
mod root;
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
pub use fair::{FairPermit, FairSemaphore};
pub use id::{Id, InvalidId, random_hex};
pub use in_use::InUse;
pub use layers::{LayerFile, Layers, Neighbours};
pub use lazy::{Origin, SEGMENT};
pub use manifest::{
    Added, Blob, Defaults, Foreign, Image, ImageLayer, Memory, Placement, Placing, Ready, Shape, Snapshot,
    Start,
};
pub use outage::{Miss, outage};
pub use platform::Platform;
pub use reserve::{Ballast, free_bytes, is_disk_full, preallocate};
pub use root::{BlankRoot, Conversion, Holder, Root};
pub use runner::{Runner, in_parallel, install_tls, tls_provider};
pub use staging::allocated_bytes;
pub use store::{Shelf, Store};
pub use upload::Uploader;

pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().expect("no holder panics")
}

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
