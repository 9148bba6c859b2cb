//! What a build asks of the agent, besides running commands. A build VM always runs the current version's agent.

use serde::{Deserialize, Serialize};

use crate::mode::Mode;
use crate::process::Blob;

/// Takes an [`Operation`].
pub const OPERATION_PATH: &str = "/aenv/v1/build/chore";
/// Takes a [`Copy`] on one line, and then a tar.
pub const COPY_PATH: &str = "/aenv/v1/build/copy";
/// Takes a [`Gather`], and gives a tar of what matches, for [`COPY_PATH`].
pub const GATHER_PATH: &str = "/aenv/v1/build/gather";

/// Where [`Operation::OpenStaging`] shows a directory for the files that a command will have mounted.
pub const STAGING: &str = "/dev/.staging";

/// The account that E2B's clients expect a sandbox to have.
pub const DEFAULT_USER: &str = "user";

#[derive(Serialize, Deserialize)]
pub enum Operation {
    MakeDirectory {
        path: String,
        owner: Option<String>,
    },
    /// Creates the account if it is missing. A new one, and `user` in any case, may use `sudo`.
    AddUser {
        name: String,
    },
    /// Creates the account `user`, with `sudo`, if it is missing. One that exists stays as it is.
    AddDefaultUser,
    GrowDisk {
        bytes: u64,
    },
    OpenStaging,
    Mount(Vec<Mount>),
    /// Undoes the two before, and deletes what was staged.
    Unmount,
    DropCaches,
}

#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub path: String,
    pub content: Content,
    pub is_read_only: bool,
}

#[derive(Serialize, Deserialize)]
pub enum Content {
    /// The file or directory of this name in [`STAGING`].
    Staged(String),
    /// A directory that lasts until [`Operation::DropCaches`]. A new one is empty, or else is the staged `seed`.
    Cache {
        id: String,
        seed: Option<String>,
        owner: (u32, u32),
        mode: u32,
    },
    Tmpfs {
        bytes: Option<u64>,
    },
    Secret {
        bytes: Blob,
        owner: (u32, u32),
        mode: u32,
    },
    /// A copy of the file that is at the path, so that changes to it are not kept.
    ScratchCopy,
}

#[derive(Serialize, Deserialize)]
pub struct Gather {
    pub patterns: Vec<String>,
    pub filter: Filter,
}

/// The flags of `COPY` that decide which files are copied, and under which names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Filter {
    /// Whether each match keeps its parent directories, from the root or from a `/./` in its pattern.
    pub parents: bool,
    /// Patterns, as in `.dockerignore`, for the names that are left out.
    pub exclude: Vec<String>,
}

impl Filter {
    pub fn is_none(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Serialize, Deserialize)]
pub struct Copy {
    pub target: Target,
    /// A pattern. The tar's paths start with its part before the first wildcard, and that prefix is removed.
    pub select: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// An absolute path. It names a directory, which is created if needed. The exception is a single file, which is
    /// copied to the path itself if that is not a directory and does not end with a slash.
    pub path: String,
    /// The owner of the copies and of new parent directories, as `user` or `user:group`, by name or number. Without it,
    /// the copies keep the source's numeric IDs.
    pub owner: Option<String>,
    /// The mode of every file and directory that is copied.
    pub mode: Option<Mode>,
}
