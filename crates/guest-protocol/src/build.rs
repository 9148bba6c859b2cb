//! What a build asks of the agent, besides running commands. A build VM always runs the current version's agent.

use serde::{Deserialize, Serialize};

/// Takes an [`Operation`].
pub const OPERATION_PATH: &str = "/aenv/v1/build/chore";
/// Takes a [`Copy`] on one line, and then a tar.
pub const COPY_PATH: &str = "/aenv/v1/build/copy";
/// Takes a list of patterns, and gives a tar of what matches, for [`COPY_PATH`].
pub const GATHER_PATH: &str = "/aenv/v1/build/gather";

/// The account that E2B's clients expect a sandbox to have.
pub const DEFAULT_USER: &str = "user";

#[derive(Serialize, Deserialize)]
pub enum Operation {
    MakeDirectory { path: String, owner: Option<String> },
    AddUser { name: String },
    GrowDisk { bytes: u64 },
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
    pub mode: Option<u32>,
}
