//! A server's version and load, and the result of draining it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Info {
    pub version: String,
    pub vmm: String,
    pub emulated: bool,
    pub disk_export: String,
    pub hardware: String,
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NodeStatus {
    /// The number of VMs that run sandboxes or build steps.
    pub vms: usize,
    /// The number of VMs that are kept for sandboxes that have just been paused.
    #[serde(default)]
    pub kept_vms: usize,
    pub promised_bytes: u64,
    /// The memory that those VMs use and do not share.
    pub private_bytes: u64,
    /// The private memory of the server and the storage process.
    pub server_bytes: u64,
    /// The memory that VMs may still take before sandboxes are put to sleep.
    pub bytes_left: u64,
    /// The number of pooled VMMs.
    #[serde(rename = "spares")]
    pub pooled_vmms: usize,
    /// The number of pooled VMs of hot templates. `standbysDue` counts those that are still to be made.
    #[serde(rename = "standbys")]
    pub pooled_vms: usize,
    #[serde(rename = "standbysDue")]
    pub pooled_vms_due: usize,
    /// The size limit of each pool.
    #[serde(rename = "mostSpares")]
    pub pool_size: usize,
}

#[derive(Default, Serialize, ToSchema)]
pub struct Drained {
    pub moved: usize,
    /// The reason for each sandbox that did not move, by its ID.
    pub failed: BTreeMap<String, String>,
}
