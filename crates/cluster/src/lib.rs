//! What makes several servers one: which nodes are alive, where a sandbox should start, and how a request gets to
//! another node.
//!
//! The catalog decides who owns what. This crate has only a view, which may be stale and then costs a request a detour.

mod cluster;
mod link;
mod peer;
mod pinning;
mod placement;
mod report;
mod seal;
mod view;

pub use crate::cluster::{Cluster, LAYERS_PATH, hold_place};
pub use crate::link::{LEAVE_GRACE, Undelivered, relay_upgraded};
pub use crate::peer::Member;
pub use crate::pinning::{connector, fingerprint};
pub use crate::placement::Need;
pub use crate::report::{Address, Profile, Report, key_hash};
pub use crate::seal::{Found, Hop, PEER_HEADER, Receipt};
