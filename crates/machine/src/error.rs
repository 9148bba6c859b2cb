//! Why a VM could not be had.

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The request cannot work as it stands.
    #[error("{0}")]
    Invalid(String),
    #[error("its agent did not answer when it was paused, and does not now")]
    StuckAgent,
    /// Two snapshots differ in more files than can be handled.
    #[error("{0}")]
    TooManyChanges(String),
    // Harbor queues its trials only if the message has these words.
    #[error(
        "the host's memory holds the maximum number of concurrent sandboxes: try again, or end or pause some"
    )]
    Full,
    /// A service other than the store is out of reach.
    #[error("{0}")]
    Unavailable(String),
    #[error("{0}")]
    StoreUnavailable(String),
    #[error("{0:#}")]
    Failed(#[from] anyhow::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Tells an outage of the store, which will pass, from other failures of a read.
    pub(crate) fn of_store(error: impl Into<anyhow::Error>) -> Self {
        let error = error.into();
        match error.downcast_ref() {
            Some(cause) if aenv_store::is_outage(cause) => {
                Self::StoreUnavailable(format!("{error:#}: try again"))
            }
            _ => Self::Failed(error),
        }
    }

    /// Whether a stored object is missing or corrupt.
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Failed(error) if error.downcast_ref().is_some_and(aenv_store::is_damage))
    }
}
