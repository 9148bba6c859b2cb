//! OCI images: finding them, and turning their layers into EROFS filesystems that a guest stacks with overlayfs.

mod budget;
mod changeset;
mod compression;
mod convert;
mod digest;
mod erofs;
mod local;
mod oci;
mod reference;
mod registry;
mod repair;
mod tar_stream;
mod tree;

pub use compression::decompress;
pub use convert::Converter;
pub use digest::Digest;
pub use local::{LocalImage, LocalLayer};
pub use oci::{Overlaybd, Recipe, Settings};
pub use reference::{Reference, has_host};
pub use registry::{Credentials, Export, ForeignBlobs, Registries, Registry, http_client};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The image or its name is wrong, so trying again will not help.
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    OverLimit(String),
    #[error("{0}")]
    NotFound(String),
    /// The registry wants another login. Many also say so of an image that does not exist.
    #[error("{0}")]
    Denied(String),
    /// The registry is unreachable or failed.
    #[error("{0}")]
    Registry(String),
    /// This host failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
}

pub type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn damaged(what: impl std::fmt::Display) -> Self {
        Self::Invalid(format!("damaged archive: {what}; export or build the image again"))
    }
}

/// A path from a tar, for an error message.
fn shown(path: &[u8]) -> String {
    format!("{:?}", String::from_utf8_lossy(&path[..path.len().min(300)]))
}
