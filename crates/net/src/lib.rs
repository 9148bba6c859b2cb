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
mod egress;
mod filter;
mod firewall;
mod forwarding;
mod namespace;
mod network;
mod other_firewalls;
mod refusals;
mod resolver;
mod slot;
mod uplink;

pub use crate::egress::Egress;
pub use crate::firewall::NetworkConfig;
pub use crate::namespace::{Namespace, TAP};
pub use crate::network::{Network, check_support};
pub use crate::other_firewalls::check_forwarding;
pub use crate::refusals::Refusal;
pub use crate::uplink::traffic;
