//! Any node takes any request. It forwards one that belongs elsewhere, and the next node decides afresh.
//!
//! A process that a reload has replaced does the same: it finishes what it has begun, and forwards all other requests
//! to its successor.

pub(crate) mod forward;
pub(crate) mod router;
pub(crate) mod traffic;
mod withheld;
