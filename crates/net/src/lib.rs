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
mod policy;
mod resolver;
mod shares;
mod uplink;

pub use crate::egress::Egress;
pub use crate::host::{Network, Terms, check_support};
pub use crate::namespace::{Namespace, TAP};
pub use crate::neighbours::check_forwarding;
pub use crate::policy::{Destination, Policy, Resolved, is_domain};

/// Netlink and `nft` block, and a namespace is entered by a whole thread.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> std::io::Result<T> + Send + 'static,
) -> std::io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
