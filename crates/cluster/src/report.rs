//! What a node says of itself with each heartbeat. Nodes of different versions meet, so a new field needs a default.

use std::time::Duration;

use aenv_types::{Id, Load, Platform};
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub profile: Profile,
    pub load: Load,
    /// Whether the node answers requests yet.
    pub is_open: bool,
}

/// What stays the same while a server runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub version: String,
    pub address: Address,
    pub platform: Platform,
    /// How long the node may miss heartbeats before it is taken for dead.
    pub lease: Duration,
    /// The [`key_hash`] of the operator's key.
    pub key_hash: Id,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Address {
    /// `HOST:PORT`
    pub authority: String,
    /// The [`fingerprint`] of its certificate, if it has TLS.
    pub certificate: Option<Id>,
}

pub fn key_hash(key: &str) -> Id {
    Id::derived(&[b"operator's key", key.as_bytes()])
}
