//! OCI images: references, registries and archives. With the feature `store`, also converting layers into EROFS
//! filesystems that a guest stacks with overlayfs.

mod compression;
#[cfg(feature = "store")]
mod convert;
mod digest;
mod error;
mod local;
mod oci;
mod reference;
mod registry;

pub use compression::decompress;
pub use digest::Digest;
pub use error::{Error, Result};
pub use local::{LocalImage, LocalLayer};
pub use oci::{Overlaybd, Recipe, Settings};
pub use reference::{Reference, has_host, parse_registry};
pub use registry::{
    AwsKeys, Credentials, DocumentCache, Export, Login, Registries, Registry, docker_login, http_client,
};
#[cfg(feature = "store")]
pub use {convert::Converter, registry::RegistryBlobs};
