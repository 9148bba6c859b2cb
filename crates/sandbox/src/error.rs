//! Why a request about a sandbox failed.

use aenv_types::{Ended, Reason, SandboxId};

use crate::lifecycle::Refusal;

/// The most commands that may wait in one sandbox's queue.
pub(crate) const MAX_WAITING: usize = 1000;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("sandbox {0:?} was not found: check its ID; it may also have ended long ago")]
    NotFound(String),
    #[error("sandbox {id} was not found: {why} (reason: {name})", id = .0, why = in_words(*.1), name = .1.name())]
    Ended(SandboxId, Reason),
    #[error("sandbox {0} was not found any more: a kill has cut this request short")]
    Interrupted(SandboxId),
    #[error("sandbox {0} {1}")]
    Refused(SandboxId, Refusal),
    /// The request cannot work as it stands.
    #[error("{0}")]
    Invalid(String),
    /// The sandbox's files keep it from working, as when a command's directory is missing.
    #[error("{0}")]
    Unusable(String),
    /// It could work, but not with what has happened before.
    #[error("{0}")]
    Conflict(String),
    #[error(
        "the agent of sandbox {0} does not answer ({1:#}): try again; a plain pause and a kill work without it"
    )]
    Unresponsive(SandboxId, anyhow::Error),
    #[error(
        "the sandbox's agent did not answer when it was paused, and does not now: resume it from its disk alone with \
         memory=false (`aenv resume --no-memory`)"
    )]
    StuckAgent,
    #[error("{}", aenv_machine::Error::Full)]
    Full,
    #[error("the maximum number of concurrent sandboxes is reached, since {0}: try again, or end some")]
    QuotaFull(aenv_catalog::Excess),
    #[error("{0}, and this sandbox alone needs {asked}: ask for less, or have it raised with `aenv quota set`", asked = .0.asked)]
    BeyondQuota(aenv_catalog::Excess),
    #[error("sandbox {0} has {most} requests waiting, which is the limit: try again, with fewer at once", most = MAX_WAITING)]
    Busy(SandboxId),
    #[error("the server is stopping or reloading: try again")]
    Closing,
    #[error(
        "this node is being drained, and no other can take the sandbox: add a node, or run `aenv node undrain`"
    )]
    Draining,
    #[error("sandbox {0} has just passed to another node: try again")]
    Elsewhere(SandboxId),
    /// The catalog is out of reach, or cannot be written.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    StoreUnavailable(String),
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

impl From<aenv_machine::Error> for Error {
    fn from(error: aenv_machine::Error) -> Self {
        match error {
            aenv_machine::Error::Invalid(message) => Self::Invalid(message),
            aenv_machine::Error::TooManyChanges(message) => Self::Unusable(message),
            aenv_machine::Error::StuckAgent => Self::StuckAgent,
            aenv_machine::Error::Full => Self::Full,
            aenv_machine::Error::Unavailable(message) => Self::Unavailable(message),
            aenv_machine::Error::StoreUnavailable(message) => Self::StoreUnavailable(message),
            aenv_machine::Error::Failed(error) => Self::Failed(error),
        }
    }
}

impl Error {
    /// Whether the request has done nothing, and another node may be able to carry it out.
    pub fn is_misrouted(&self) -> bool {
        matches!(self, Self::Elsewhere(_) | Self::Closing)
    }

    /// Whether the host or a service has failed the request, which was in order itself.
    pub(crate) fn is_failure(&self) -> bool {
        matches!(self, Self::Failed(_) | Self::Unavailable(_) | Self::StoreUnavailable(_))
    }

    /// Whether a stored object is missing or corrupt.
    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Failed(error) if error.downcast_ref().is_some_and(aenv_store::is_damage))
    }

    /// The answer for a sandbox that has no record. `ended` is what the catalog says of its end.
    pub(crate) fn missing(id: &SandboxId, ended: aenv_catalog::Result<Option<Ended>>) -> Self {
        match ended {
            Ok(Some(ended)) => Self::Ended(id.clone(), ended.termination.reason),
            Ok(None) => Self::NotFound(id.to_string()),
            Err(error) => error.into(),
        }
    }
}

pub(crate) fn in_words(reason: Reason) -> &'static str {
    match reason {
        Reason::Killed => "it was killed",
        Reason::Timeout => "its time ran out",
        Reason::GuestCrash => "its guest crashed or shut down",
        Reason::GuestOutOfMemory => "its guest ran out of memory",
        Reason::Lost => "it was lost to a failure of the infrastructure, not of its own",
    }
}
