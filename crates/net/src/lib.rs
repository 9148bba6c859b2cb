//! Guests' networks.
//!
//! ```text
//! guest ── tap0 ─┤ the VM's namespace ├─ uplink ── aenvN ─┤ the host ├── the world
//!                  the sandbox's rules                      the operator's rules
//!                  NAT to the slot's address, DNS           NAT to the host's address
//! ```
//!
//! The server reaches a guest from inside its namespace. Nothing else can open a connection to it.

mod conntrack;
mod egress;
mod firewall;
mod forwarding;
mod host;
mod namespace;
mod neighbours;
mod netlink;
mod resolver;
mod shares;
mod uplink;

pub use crate::egress::Egress;
pub use crate::host::{Network, Terms, check_support};
pub use crate::namespace::{Namespace, TAP};
pub use crate::neighbours::check_forwarding;
