//! What makes several servers one: who is alive, where a sandbox should start, and how a request gets to another node.
//!
//! The catalog decides who owns what. All here is a view that may be stale, and only ever costs a detour for that.

mod layers;
mod link;
mod membership;
mod pinning;
mod placement;
mod seal;
mod sketch;

use std::collections::HashMap;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_catalog::Catalog;
use aenv_sync::lock;
use aenv_types::{Id, Platform};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;

pub use crate::layers::LAYERS_PATH;
pub use crate::link::{PARTING, Undelivered, relay_upgraded};
use crate::membership::Peer;
pub use crate::membership::{Member, hold_place};
pub use crate::pinning::fingerprint;
pub use crate::placement::{COST_OF_A_START, Need};
pub use crate::seal::{Hop, PEER_HEADER, Receipt};
pub use crate::sketch::{RecentLayers, Sketch};

/// What a node says of itself with each heartbeat. Nodes of different versions meet, so a new field needs a default.
#[derive(Clone, Serialize, Deserialize)]
pub struct Report {
    pub profile: Profile,
    pub load: Load,
    /// Whether it answers requests yet.
    pub is_open: bool,
}

/// What stays the same while a server runs.
#[derive(Clone, Serialize, Deserialize)]
pub struct Profile {
    pub name: String,
    pub version: String,
    pub address: Address,
    pub platform: Platform,
    /// How long it may be silent.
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

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Load {
    pub vms: usize,
    /// What VMs may still take.
    pub free_bytes: u64,
    pub layers: Sketch,
    pub is_draining: bool,
}

pub struct Cluster {
    catalog: Catalog,
    profile: Profile,
    load: Box<dyn Fn() -> Load + Send + Sync>,
    is_open: AtomicBool,
    /// With which nodes prove to each other that they can read the catalog.
    secret: String,
    /// This node too.
    peers: Mutex<HashMap<Id, Peer>>,
    /// When `peers` was last read for a caller.
    looked: tokio::sync::Mutex<Option<std::time::Instant>>,
    upheaval: Notify,
}

impl Cluster {
    pub async fn join(
        catalog: Catalog,
        profile: Profile,
        load: impl Fn() -> Load + Send + Sync + 'static,
    ) -> aenv_catalog::Result<Arc<Self>> {
        let secret = catalog.agree_on("secret", &aenv_types::random_hex(32)).await?;
        let (is_open, peers, looked, upheaval) = Default::default();
        let cluster =
            Self { catalog, profile, load: Box::new(load), is_open, secret, peers, looked, upheaval };
        cluster.catalog.join(&cluster.report()).await?;
        cluster.read_peers().await?;
        Ok(Arc::new(cluster))
    }

    /// This node's.
    pub fn id(&self) -> &Id {
        self.catalog.node()
    }

    pub fn lease(&self) -> Duration {
        self.profile.lease
    }

    /// Whether any node has `secret` as its own key. They differ while that is being changed.
    pub fn knows_key(&self, secret: &str) -> bool {
        let hash = key_hash(secret);
        lock(&self.peers).values().any(|peer| peer.report.profile.key_hash == hash)
    }
}

pub fn key_hash(key: &str) -> Id {
    Id::derived(&[b"operator's key", key.as_bytes()])
}
