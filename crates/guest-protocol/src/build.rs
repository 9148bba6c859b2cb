//! What a build asks of the agent, besides running commands. Each VM of a build holds the present agent.

use serde::{Deserialize, Serialize};

/// Takes a [`Chore`].
pub const CHORE_PATH: &str = "/aenv/v1/build/chore";
/// Takes a [`Copy`] on one line, and then a tar.
pub const COPY_PATH: &str = "/aenv/v1/build/copy";
/// Takes a list of patterns, and gives a tar of what matches, for [`COPY_PATH`].
pub const GATHER_PATH: &str = "/aenv/v1/build/gather";

/// Who E2B's clients expect to be.
pub const USUAL_USER: &str = "user";

#[derive(Serialize, Deserialize)]
pub enum Chore {
    MakeDirectory { path: String, owner: Option<String> },
    AddUser { name: String },
    GrowDisk { bytes: u64 },
}

#[derive(Serialize, Deserialize)]
pub struct Copy {
    pub target: Target,
    /// The tar's paths start with the part of this pattern that has no wildcard, which is left out.
    pub select: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Target {
    /// Absolute. It is a directory, which is created if need be; but if it neither is one nor ends with a slash, a
    /// single file is copied to it.
    pub path: String,
    /// `user` or `user:group`, by name or number, for what is copied and for new parents. Without it, what is copied
    /// keeps the source's numbers.
    pub owner: Option<String>,
    /// For every file and directory that is copied.
    pub mode: Option<u32>,
}
