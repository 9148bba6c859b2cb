//! Reads and writes files inside the guest, so that two snapshots can be compared, and changes copied.
//! Paths are absolute, and any bytes.

use serde::{Deserialize, Serialize};

use crate::process::Blob;

/// Takes a list of directories, and gives a list of [`Entry`] for each, or null once the reply is full.
pub const LIST_PATH: &str = "/aenv/v1/survey/list";
/// Takes a list of files, and gives each one's SHA-256.
pub const DIGEST_PATH: &str = "/aenv/v1/survey/digest";
/// Takes a list of files, and streams their contents, one after the other.
pub const READ_PATH: &str = "/aenv/v1/survey/read";
/// Takes a list of paths, and gives each with its links resolved, as far as it exists.
pub const RESOLVE_PATH: &str = "/aenv/v1/survey/resolve";
/// Takes a line with a list of [`Edit`], followed by the contents of the files among them. Gives an [`Edited`] for each.
pub const EDIT_PATH: &str = "/aenv/v1/survey/edit";

#[derive(Serialize, Deserialize)]
pub struct Edit {
    pub path: Blob,
    /// What is to be there. With `None` it is deleted.
    pub entry: Option<Entry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Edited {
    Done,
    /// It would have gone through a link, or deleted a directory that is not empty.
    Blocked,
    /// A layer that was added over the root has the path.
    InLayer,
    NoRoom,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Entry {
    pub name: Blob,
    /// The mode, including the bits of the file's type.
    pub mode: u32,
    pub owner: (u32, u32),
    /// A file's length, or a device's number.
    pub size: u64,
    /// The time of its last change, in seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The target of a symbolic link.
    pub target: Option<Blob>,
    /// The SHA-256 of its extended attributes, if it has any.
    pub attributes: Option<Blob>,
    /// If this is false, the entry and everything in it are unchanged from the image.
    pub is_written: bool,
}

impl Entry {
    /// One of the `S_IF…` constants.
    pub fn file_type(&self) -> u32 {
        self.mode & 0o170_000
    }

    /// The size of its content. Only a file has any.
    pub fn length(&self) -> u64 {
        if self.file_type() == 0o100_000 { self.size } else { 0 }
    }
}
