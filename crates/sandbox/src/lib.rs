//! Sandboxes. A sandbox is a record, a snapshot and at most one running VM.
//!
//! [`Node`] has the two verbs, `capture` and `restore`. [`Sandboxes`] keeps a task for each sandbox, and
//! [`ProjectSandboxes`] builds every operation from those.

mod actor;
mod additions;
mod adoption;
mod agent;
mod blank;
mod build_vm;
mod custody;
mod diff;
mod ending;
mod eviction;
mod idle;
mod keyed;
mod launch;
mod lifecycle;
mod limits;
mod link;
mod locks;
mod loss;
mod machine;
mod modules;
mod node;
mod observe;
mod orders;
mod pressure;
mod project;
mod quota;
mod reader;
mod room;
mod sandboxes;
mod spares;
mod standby;
mod starts;
mod timing;
mod tokens;
mod warm;
mod working_set;

pub use additions::{Addition, MAX_ADDITIONS};
pub use agent::{Agent, Stream};
pub use build_vm::{BuildVm, Running};
pub use diff::{Change, Comparison, Difference};
pub use lifecycle::Refusal;
pub use limits::check_shape;
pub use locks::{Lock, Locks, Subject};
pub use node::{Node, NodeConfig};
pub use observe::LogEntry;
pub use project::{Connected, ForkPoint, ProjectSandboxes};
pub use room::MemoryUse;
pub use sandboxes::Sandboxes;
pub use spares::SpareCount;
pub use timing::PhaseTimer;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("sandbox {0:?} was not found: check its ID; it may also have ended long ago")]
    NotFound(String),
    #[error("sandbox {id} was not found: {why} (reason: {name})", id = .0, why = ending::in_words(*.1), name = .1.name())]
    Ended(aenv_types::Id, aenv_types::Reason),
    #[error("sandbox {0} was not found any more: a kill has cut this request short")]
    Interrupted(aenv_types::Id),
    #[error("sandbox {0} {1}")]
    Refused(aenv_types::Id, Refusal),
    /// The request cannot work as it stands.
    #[error("{0}")]
    Invalid(String),
    /// It could work, but not with what has happened before.
    #[error("{0}")]
    Conflict(String),
    #[error(
        "the agent of sandbox {0} does not answer ({1:#}): try again; a plain pause and a kill work without it"
    )]
    Unresponsive(aenv_types::Id, anyhow::Error),
    // Harbor queues its trials only on these words.
    #[error(
        "the host's memory holds the maximum number of concurrent sandboxes: try again, or end or pause some"
    )]
    Full,
    #[error("the maximum number of concurrent sandboxes is reached, since {0}: try again, or end some")]
    QuotaFull(aenv_catalog::Excess),
    #[error("{0}, and this sandbox alone is more: ask for less, or have it raised with `aenv quota set`")]
    BeyondQuota(aenv_catalog::Excess),
    #[error("sandbox {0} has {most} requests waiting, which is the limit: try again, with fewer at once", most = limits::MAX_WAITING)]
    Busy(aenv_types::Id),
    #[error("the server is stopping or reloading: try again")]
    Closing,
    #[error(
        "this node is being drained, and no other can take the sandbox: add a node, or run `aenv node undrain`"
    )]
    Draining,
    #[error("sandbox {0} has just passed to another node: try again")]
    Elsewhere(aenv_types::Id),
    /// The catalog is out of reach, or cannot be written.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    StoreAway(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<aenv_catalog::Error> for Error {
    fn from(error: aenv_catalog::Error) -> Self {
        match error {
            aenv_catalog::Error::Unavailable(_) => Self::Unavailable(error.to_string()),
            _ => Self::Failed(anyhow::Error::msg(error)),
        }
    }
}

impl From<aenv_template::Error> for Error {
    fn from(error: aenv_template::Error) -> Self {
        if let aenv_template::Error::Catalog(error) = error {
            error.into()
        } else {
            Self::Failed(error.into())
        }
    }
}

impl Error {
    /// Whether the request has done nothing, and another node may be able to carry it out.
    pub fn is_misrouted(&self) -> bool {
        matches!(self, Self::Elsewhere(_) | Self::Closing)
    }

    /// Whether the host or a service has failed the request, which was in order itself.
    fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Unavailable(_) | Self::StoreAway(_))
    }

    /// For a change to a sandbox's record.
    fn about(sandbox: &aenv_types::Id, error: aenv_catalog::Error) -> Self {
        if matches!(error, aenv_catalog::Error::NotOwner) {
            Self::Elsewhere(sandbox.clone())
        } else {
            error.into()
        }
    }

    /// For a read of the store.
    fn of_store(error: anyhow::Error) -> Self {
        match error.downcast_ref() {
            Some(cause) if aenv_store::is_outage(cause) => Self::StoreAway(format!("{error:#}: try again")),
            _ => Self::Failed(error),
        }
    }
}
