//! Lists and hashes files inside the guest, so that two snapshots can be compared. Paths are absolute, and any bytes.

use serde::{Deserialize, Serialize};

use crate::process::Blob;

/// Takes a list of directories, and gives a list of [`Entry`] for each.
pub const LIST_PATH: &str = "/aenv/v1/survey/list";
/// Takes a list of files, and gives each one's SHA-256.
pub const DIGEST_PATH: &str = "/aenv/v1/survey/digest";

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: Blob,
    /// The mode, including the bits of the file's type.
    pub mode: u32,
    pub owner: (u32, u32),
    /// A file's length, or a device's number.
    pub size: u64,
    /// The target of a symbolic link.
    pub target: Option<Blob>,
    /// The SHA-256 of its extended attributes, if it has any.
    pub attributes: Option<Blob>,
    /// If this is false, the entry and everything in it are unchanged from the image.
    pub is_written: bool,
}
