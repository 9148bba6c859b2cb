//! Why an operation failed. Each protocol maps these to its own status codes.

use std::io;

use aenv_types::NodeId;
use axum::http::StatusCode;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Sandbox(#[from] aenv_sandbox::Error),
    #[error(transparent)]
    Template(#[from] aenv_template::Error),
    #[error(transparent)]
    Build(#[from] aenv_build::Error),
    #[error(transparent)]
    Volume(#[from] aenv_volume::Error),
    #[error("the project is at the limit of {0} secrets: delete some")]
    TooManySecrets(i64),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    NotFound(String),
    /// The request is valid, but not in the present state.
    #[error("{0}")]
    Conflict(String),
    /// A container's sandbox has ended, and neither its user nor its entry point caused that.
    #[error("{0}")]
    Lost(String),
    /// The host's memory or the project's quota has no room for another sandbox now.
    #[error("{0}")]
    NoRoom(String),
    /// The catalog, the store or another node failed, and a later attempt may succeed.
    #[error("{0}")]
    Unavailable(String),
    /// The request had no effect, and should be routed again.
    #[error("{0}")]
    Misrouted(String),
    /// A node that another asked to start a sandbox has no room, or could not be reached.
    #[error("{0}")]
    Declined(String),
    /// Another node refused the request.
    #[error("{message}")]
    Remote { status: StatusCode, message: String },
    #[error("this is for the nodes of this cluster, and the request is from none")]
    NotAPeer,
    #[error("this Idempotency-Key came with another request before: use a new key")]
    IdempotencyMismatch,
    #[error(
        "the server stopped during this Idempotency-Key's request: look for its result in the lists, or use a new key"
    )]
    OutcomeUnknown,
    #[error("{0}")]
    Internal(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether the request had no effect, so that another node or a newer process may carry it out.
    pub fn is_misrouted(&self) -> bool {
        match self {
            Self::Sandbox(error) => error.is_misrouted(),
            other => matches!(other, Self::Misrouted(_)),
        }
    }

    pub(crate) fn unavailable(cause: impl ToString) -> Self {
        Self::Unavailable(cause.to_string())
    }

    pub(crate) fn internal(cause: impl ToString) -> Self {
        Self::Internal(cause.to_string())
    }

    pub(crate) fn unreachable(node: &NodeId) -> Self {
        Self::Misrouted(format!(
            "the node {node} cannot be reached from this one: try again, and see `aenv node list`"
        ))
    }

    pub(crate) fn unanswered(node: &NodeId, cause: &str) -> Self {
        Self::Unavailable(format!(
            "the node {node} did not answer ({cause}), and may have done what was asked: try again"
        ))
    }

    /// Reads the error in another node's response.
    pub(crate) fn remote(status: StatusCode, body: &[u8]) -> Self {
        let refusal: serde_json::Value = serde_json::from_slice(body).unwrap_or_default();
        let message = refusal["message"].as_str().unwrap_or("the request was refused with no reason").into();
        match status {
            StatusCode::MISDIRECTED_REQUEST => Self::Declined(message),
            _ => Self::Remote { status, message },
        }
    }
}

impl From<aenv_catalog::Error> for Error {
    fn from(error: aenv_catalog::Error) -> Self {
        match error {
            aenv_catalog::Error::Unavailable(_) => Self::unavailable(error),
            _ => Self::internal(error),
        }
    }
}

impl From<aenv_machine::Error> for Error {
    fn from(error: aenv_machine::Error) -> Self {
        Self::Sandbox(error.into())
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        if aenv_store::is_outage(&error) { Self::unavailable(error) } else { Self::internal(error) }
    }
}

/// Runs `work` in its own task, so that it finishes even if the client hangs up. A panic in it becomes an error.
pub fn detached<T: Send + 'static>(
    work: impl Future<Output = Result<T>> + Send + 'static,
) -> impl Future<Output = Result<T>> {
    // Every future that waits for this one would otherwise have room for `work`, and fill the stack as it is moved.
    let work = Box::pin(work);
    async { tokio::spawn(work).await.map_err(Error::internal)? }
}
