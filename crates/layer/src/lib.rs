//! Block layers in overlaybd's format.
//!
//! A [`WritableLayer`] takes writes and seals into an immutable [`Layer`]. A [`Stack`] reads many layers through one
//! merged index. A [`BlockDevice`] is a stack with a writable layer on top.

mod device;
mod extent;
mod journal;
mod layer;
mod lsmt;
mod merge;
mod source;
mod stack;
mod wrapper;
mod writable;
mod zfile;

pub use device::BlockDevice;
pub use layer::Layer;
pub use merge::merge;
pub use source::{FileSource, Reach, Source, trying_again};
pub use stack::Stack;
pub use writable::WritableLayer;
pub use zfile::{Codec, Unwrapped, compress, is_compressed, unwrap};

/// The unit of a layer's index.
pub const SECTOR: u64 = 512;
/// The unit in which zeros and unchanged bytes are detected.
pub const PAGE: u64 = 4096;

fn damaged(what: impl std::fmt::Display) -> std::io::Error {
    std::io::Error::new(std::io::ErrorKind::InvalidData, format!("damaged layer: {what}"))
}

/// Converts a length that cannot overflow, because it is bounded by a buffer in memory.
pub fn in_memory(length: u64) -> usize {
    usize::try_from(length).expect("the length lies within a buffer")
}

/// The `N` bytes at `at`, for `from_le_bytes`.
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|i| bytes[at + i])
}

fn put(bytes: &mut [u8], at: usize, value: &[u8]) {
    bytes[at..at + value.len()].copy_from_slice(value);
}
