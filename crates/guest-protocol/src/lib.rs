//! All that the host and the guest agent agree on.

pub mod archive;
pub mod build;
pub mod connect;
pub mod control;
pub mod environment;
pub mod keyed;
#[cfg(target_os = "linux")]
pub mod link;
pub mod process;
pub mod survey;

/// Where the agent listens, as E2B's clients expect.
pub const AGENT_PORT: u16 = 49983;

/// For an image that names none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
