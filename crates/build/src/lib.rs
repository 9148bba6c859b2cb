//! Builds. A step restores a VM, works in it and captures it, so no part of a build runs on the host.
//!
//! A build's template appears only when all of it has succeeded. Until then its names stay where they are.
//! A started build outlives its server: the catalog has its input, and the cache has its finished steps.

mod builds;
mod cache;
mod command;
mod failure;
mod input;
mod job;
mod launch;
mod log;
mod output;
mod quota;
mod runner;
mod shell;
mod steps;
mod uploads;
mod work;

pub use builds::{Builds, ProjectBuilds, Request};
pub use input::{Input, Planner};
pub use job::check_plan;
pub use launch::{READY_TIMEOUT, start_anew};
pub use log::Log;
pub use uploads::{ProjectUploads, UploadPeers, Uploads};

/// What a failure's `place` is when it comes before a stage's first step, or after the last stage.
pub const BASE: &str = "base";
pub const FINALIZE: &str = "finalize";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no build {0:?}: a build's record is kept for 30 days")]
    NotFound(String),
    #[error("{0}")]
    Invalid(String),
    #[error("the files are over the limit of 10 GiB for one step: copy them in several")]
    TooLarge,
    #[error(
        "the files are over the {mib} MiB that the server's disk has room for in one upload: copy fewer at once, \
         or give the server's home more space"
    )]
    NoSpace { mib: u64 },
    #[error(
        "uploads in progress and the files of running builds take all of the project's share of the server's disk: \
         try again when some have ended"
    )]
    UploadsBusy,
    // Harbor queues a build, instead of failing it, only if the message has these words.
    #[error("the project has the maximum number of concurrent builds, {max}: try again, or cancel some", max = builds::MAX_UNFINISHED)]
    TooMany,
    #[error(transparent)]
    Template(#[from] aenv_template::Error),
    #[error(transparent)]
    Catalog(#[from] aenv_catalog::Error),
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;
