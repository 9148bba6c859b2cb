//! A project's quota and usage.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// In a quota, what is null or left out has no limit.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Amounts {
    pub running: Option<u32>,
    /// The total for running sandboxes and builds.
    #[serde(rename = "cpuCount")]
    pub vcpus: Option<u32>,
    /// The total for running sandboxes and builds.
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    /// Sandboxes, running or paused.
    pub sandboxes: Option<u32>,
    /// Templates and snapshots.
    pub templates: Option<u32>,
    /// Builds that are running a step. Others wait for their turn.
    pub builds: Option<u32>,
    /// The size of templates, snapshots, uploads and cached steps. A layer that several of them share counts once.
    #[serde(rename = "storageMB")]
    pub storage_mib: Option<u32>,
}
