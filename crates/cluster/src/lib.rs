//! What makes several servers one: which nodes are alive, where a sandbox should start, and how a request gets to
//! another node.
//!
//! The catalog decides who owns what. This crate has only a view, which may be stale and then costs a request a detour.

mod cluster;
mod layers;
mod link;
mod peer;
mod pinning;
mod placement;
mod report;
mod seal;
mod sketch;

pub use crate::cluster::{Cluster, hold_place};
pub use crate::layers::LAYERS_PATH;
pub use crate::link::{LEAVE_GRACE, Undelivered, relay_upgraded};
pub use crate::peer::Member;
pub use crate::pinning::fingerprint;
pub use crate::placement::{COST_OF_A_START, Need};
pub use crate::report::{Address, Load, Profile, Report, key_hash};
pub use crate::seal::{Hop, PEER_HEADER, Receipt};
pub use crate::sketch::{RecentLayers, Sketch};
