//! A client for OCI registries.

mod docker_config;
#[cfg(feature = "store")]
mod ecr;
mod endpoint;
mod login;
mod pull;
mod push;
#[cfg(feature = "store")]
mod ranges;
mod reply;
mod settings;
mod transport;

pub use self::docker_config::docker_login;
pub use self::login::{AwsKeys, Credentials, Login};
pub use self::pull::{DocumentCache, Registry};
pub use self::push::Export;
#[cfg(feature = "store")]
pub use self::ranges::RegistryBlobs;
pub use self::settings::Registries;
pub use self::transport::http_client;
