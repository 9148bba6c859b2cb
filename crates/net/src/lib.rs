//! Networking for guests.
//!
//! ```text
//! guest ── tap0 ─┤ the VM's namespace ├─ uplink ── aenvN ─┤ the host ├── the world
//!                  the sandbox's rules                      the operator's rules
//!                  NAT to the slot's address, DNS           NAT to the host's address
//! ```
//!
//! The server reaches a guest from inside its namespace. Nothing else can open a connection to it.

mod connection_limits;
mod conntrack;
mod firewall;
mod forwarding;
mod namespace;
mod network;
mod other_firewalls;
mod probe;
mod slot;
mod uplink;

pub use crate::connection_limits::RateLimiter;
pub use crate::conntrack::{forget_connections, reset_connections};
pub use crate::firewall::{Firewall, MAX_REFUSED, NetworkConfig, PROXY_PORT, SandboxRules, refused_packets};
pub use crate::namespace::{Namespace, TAP};
pub use crate::network::{Network, check_support};
pub use crate::probe::{check_forwarding, check_unknown_firewalls};
pub use crate::uplink::traffic;
