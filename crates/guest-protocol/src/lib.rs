//! The messages, paths and constants that the host and the guest agent share.

pub mod archive;
pub mod build;
pub mod connect;
pub mod container;
pub mod control;
pub mod dns;
pub mod environment;
pub mod frames;
pub mod inspect;
pub mod keyed;
#[cfg(target_os = "linux")]
pub mod link;
pub mod mode;
#[cfg(target_os = "linux")]
pub mod netlink;
pub mod process;
pub mod redact;
pub mod results;
pub mod service;

/// Where the agent listens, as E2B's clients expect.
pub const AGENT_PORT: u16 = 49983;

/// The `PATH` for an image that sets none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
