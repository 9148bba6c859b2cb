//! How busy a node is, as it tells the other nodes.

use serde::{Deserialize, Serialize};

use crate::Sketch;

/// How much memory a VM is taken to need until it has been measured.
pub const START_BYTES: u64 = 64 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Load {
    pub vms: usize,
    /// The memory that VMs may still take.
    pub free_bytes: u64,
    pub layers: Sketch,
    pub is_draining: bool,
}
