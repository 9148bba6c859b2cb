//! Why an operation on a volume failed.

use std::io;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("there is no such file or directory")]
    NotFound,
    #[error("it has been deleted")]
    Stale,
    #[error("it exists already")]
    Exists,
    #[error("it is no directory")]
    NotDirectory,
    #[error("it is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("a name is over the limit of 255 bytes, or a path over that of 4095")]
    NameTooLong,
    #[error("{0}")]
    Invalid(&'static str),
    #[error("its mode forbids that")]
    AccessDenied,
    #[error("only its owner may do that")]
    NotOwner,
    #[error(
        "the volume or its project is at its limit: delete files, or raise the limit with `aenv volume limit`"
    )]
    OverQuota,
    #[error(transparent)]
    Catalog(#[from] aenv_catalog::Error),
    #[error(transparent)]
    Store(#[from] io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Whether a later attempt may succeed by itself. This one may have taken effect.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Catalog(error) => !matches!(error, aenv_catalog::Error::Record(_)),
            Self::Store(error) => aenv_store::is_outage(error),
            _ => false,
        }
    }
}
