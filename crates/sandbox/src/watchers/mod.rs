//! The loops that watch all of a node's sandboxes, and send commands to those that need one.

pub(crate) mod faults;
pub(crate) mod idle;
pub(crate) mod pressure;
pub(crate) mod sweep;
pub(crate) mod unresponsive;
pub(crate) mod usage;
