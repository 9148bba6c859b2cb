//! Where snapshots live: immutable objects under their IDs, and the manifest that ties them together.

mod directory;
mod id;
mod manifest;

pub use directory::{Shelf, Store};
pub use id::{Id, InvalidId, random_hex};
pub use manifest::{Defaults, Image, ImageLayer, Memory, Placement, Platform, Shape, Snapshot};
