//! The host's requests to the agent, which the proxy never forwards.
//!
//! Old snapshots hold old agents. So a field may be added only if an agent that ignores it still works;
//! anything else takes a path with a new version.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

pub const WAKE_PATH: &str = "/aenv/v1/wake";
pub const MOUNT_PATH: &str = "/aenv/v1/mount";

/// Sent whenever the guest has stood still, before any caller gets in.
#[derive(Serialize, Deserialize)]
pub struct Wake {
    /// Since the Unix epoch.
    pub now: Duration,
    pub entropy: [u8; 32],
    pub identity: Identity,
}

/// What makes the guest this sandbox and not its sibling.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Identity {
    pub env: BTreeMap<String, String>,
    /// `user` or `user:group`, by name or number.
    pub user: Option<String>,
    pub working_dir: Option<String>,
}

/// Sent once, to a blank: assemble the root from these parts of the image drive, lowest first, and the disk.
#[derive(Serialize, Deserialize)]
pub struct Mount {
    pub layers: Vec<Partition>,
}

#[derive(Serialize, Deserialize)]
pub struct Partition {
    pub offset: u64,
    pub size: u64,
}
