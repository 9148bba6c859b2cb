//! The JSON shapes, options and filters that E2B's routes and our own have in common.

pub(crate) mod changes;
pub(crate) mod create;
pub(crate) mod filter;
mod interception;
pub(crate) mod network;
pub(crate) mod options;
pub(crate) mod sandbox;
pub(crate) mod template;
