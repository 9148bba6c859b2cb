//! The egress process, which outlives the server, and its client.
//!
//! ```text
//! guest ── its rules ─┬─ DNS queries ──────────── resolver ── the host's resolvers
//!                     ├─ connections by name ──── proxy ───┬─ the host's rules ── the world
//!                     └─ all other packets ────────────────┘
//! ```
//!
//! The process has sockets in each VM's namespace. It also writes the namespace's rules, because they depend on what the
//! guest has looked up. Secrets are only ever in its memory.

mod authority;
mod client;
mod credentials;
mod daemon;
mod egress;
mod filter;
mod proxy;
mod refusals;
mod resolver;
mod wire;

pub use crate::authority::Authority;
pub use crate::client::EgressClient;
pub use crate::credentials::{Credentials, Header, Vault};
pub use crate::daemon::serve;
pub use crate::egress::Egress;
pub use crate::proxy::{Opening, parse_roots};
pub use crate::refusals::Refusal;
