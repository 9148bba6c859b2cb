//! What a project may have, and has.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// In a quota, what is null or left out has no limit.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Amounts {
    pub running: Option<u32>,
    /// Of the running sandboxes and builds together.
    #[serde(rename = "cpuCount")]
    pub vcpus: Option<u32>,
    /// Of the running sandboxes and builds together.
    #[serde(rename = "memoryMB")]
    pub memory_mib: Option<u32>,
    /// Running or paused.
    pub sandboxes: Option<u32>,
    /// With snapshots.
    pub templates: Option<u32>,
    /// Those that are running a step. Others wait for their turn.
    pub builds: Option<u32>,
    /// Of templates, snapshots, uploads and cached steps. A layer that several of them share counts once.
    #[serde(rename = "storageMB")]
    pub storage_mib: Option<u32>,
}
