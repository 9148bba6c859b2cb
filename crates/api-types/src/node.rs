//! What a server says of itself.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    pub version: String,
    pub vmm: String,
    pub emulated: bool,
    pub disk_export: String,
    #[serde(default)]
    pub hardware: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// Those of sandboxes and of builds' steps.
    pub vms: usize,
    pub promised_bytes: u64,
    /// What those VMs use and do not share.
    pub private_bytes: u64,
    /// The same of the server and the volume server.
    pub server_bytes: u64,
    /// What VMs may still take before sandboxes are put to sleep.
    pub bytes_left: u64,
    /// VMMs that wait for a sandbox.
    pub spares: usize,
    /// Restored machines of hot templates that do, and those that are still to be made.
    pub standbys: usize,
    pub standbys_due: usize,
    /// Of each kind.
    pub most_spares: usize,
}
