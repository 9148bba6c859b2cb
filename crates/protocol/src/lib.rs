//! All that the host and the guest agent agree on.

pub mod archive;
pub mod connect;
pub mod control;
pub mod link;
pub mod process;

/// Where the agent listens, as E2B's clients expect.
pub const AGENT_PORT: u16 = 49983;
