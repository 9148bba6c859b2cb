//! Block layers in overlaybd's format.
//!
//! A [`WritableLayer`] takes writes and seals into an immutable [`Layer`]. A [`Stack`] reads many layers through one
//! merged index. A [`Volume`] is a stack with a draft on top.

mod draft;
mod extent;
mod journal;
mod layer;
mod lsmt;
mod merge;
mod source;
mod stack;
mod volume;
mod wrapper;
mod zfile;

pub use draft::WritableLayer;
pub use layer::Layer;
pub use merge::merge;
pub use source::{FileSource, Reach, Source, trying_again};
pub use stack::Stack;
pub use volume::Volume;
pub use zfile::{Codec, Unwrapped, compress, is_compressed, unwrap};

/// The unit of a layer's index.
pub const SECTOR: u64 = 512;
/// The unit in which zeros and unchanged bytes are detected.
pub const PAGE: u64 = 4096;

fn damaged(what: impl std::fmt::Display) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, format!("damaged layer: {what}"))
}

/// A length that is bounded by a buffer already in memory.
fn in_memory(length: u64) -> usize {
    usize::try_from(length).expect("the length lies within a buffer")
}

/// The `N` bytes at `at`, for `from_le_bytes`.
fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}
