//! Volumes: filesystems that sandboxes on any nodes share.
//!
//! ```text
//! a guest's kernel ── nfs ──┬─ names, attributes ── the catalog
//! the content API ── paths ─┴─ content ──────────── chunks in the store
//! ```
//!
//! A volume is only rows and objects, so no path in it means anything on the host. Each change is one transaction, and a
//! node keeps nothing that it has acknowledged as stable.

mod attributes;
mod change;
mod collect;
mod content;
mod error;
mod filesystem;
mod journal;
mod names;
pub mod nfs;
mod paths;
mod restore;
#[cfg(test)]
mod tests;
mod volumes;

pub use aenv_catalog::{Inode, InodeKind, Volume};

pub use crate::attributes::NewAttributes;
pub use crate::error::{Error, Result};
pub use crate::filesystem::Filesystem;
pub use crate::paths::Paths;
pub use crate::restore::LostVolume;
pub use crate::volumes::Volumes;
