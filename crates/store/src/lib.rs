//! Where snapshots live: immutable objects under their IDs, and the manifest that ties them together.
//!
//! ```text
//! capture, import ──▶ staging ──upload──▶ bucket ──ranges──▶ cache ──▶ guests
//! ```
//!
//! An object is uploaded once a GC root or a [`Conversion`] needs it, and collected once none does. Calls block.

pub mod adoption;
mod backlog;
mod bucket;
mod cache;
mod check;
mod chunks;
mod collect;
mod conversion;
mod document;
mod failed_uploads;
mod layers;
mod lazy;
mod metadata_cache;
mod outage;
mod references;
mod reserve;
mod runner;
mod shelf;
mod staging;
mod store;
mod trace;
mod transfer;
mod upload;

use aenv_layer::in_memory;

pub use bucket::Piece;
pub use cache::{Cache, CacheReport};
pub use check::{Findings, check};
pub use chunks::Chunks;
pub use collect::Collected;
pub use conversion::Conversion;
pub use layers::{LayerFile, Layers, Neighbours};
pub use lazy::{Origin, SEGMENT};
pub use outage::{Miss, is_damage, is_outage, is_refusal, outage};
pub use reserve::{Ballast, DiskSpace, free_bytes, is_disk_full, preallocate};
pub use runner::{Runner, in_parallel};
pub use shelf::Shelf;
pub use staging::allocated_bytes;
pub use store::Store;
pub use transfer::copy_missing;
pub use upload::Uploader;

/// Prefixes an error's message with `what`, and keeps its kind.
fn about(what: impl std::fmt::Display, error: &std::io::Error) -> std::io::Error {
    std::io::Error::new(error.kind(), format!("{what}: {error}"))
}

/// Turns "not found" into `None`.
fn found<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}
