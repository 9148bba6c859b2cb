//! A client for OCI registries.

mod endpoint;
mod pull;
mod push;
#[cfg(feature = "store")]
mod ranges;

pub use self::endpoint::{Credentials, http_client};
pub use self::pull::{Registries, Registry};
pub use self::push::Export;
#[cfg(feature = "store")]
pub use self::ranges::RegistryBlobs;
