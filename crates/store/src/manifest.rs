//! The snapshot manifest. Templates, checkpoints, paused sandboxes, fork points and blanks are all this.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::Id;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    pub shape: Shape,
    pub image: Image,
    /// The writable disk's layers, lowest first. With none, a sandbox gets a newly formatted disk.
    pub disk: Vec<Id>,
    /// With none, a sandbox starts from a blank.
    pub memory: Option<Memory>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    pub vcpus: u32,
    pub memory_mib: u32,
    pub disk_mib: u32,
}

impl Shape {
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }

    pub fn disk_bytes(self) -> u64 {
        u64::from(self.disk_mib) << 20
    }
}

impl Default for Shape {
    fn default() -> Self {
        Self { vcpus: 1, memory_mib: 1024, disk_mib: 20 << 10 }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    /// Lowest first.
    pub layers: Vec<ImageLayer>,
    pub defaults: Defaults,
}

/// A layer that holds one EROFS filesystem of `size` bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImageLayer {
    pub id: Id,
    pub size: u64,
}

/// What a command gets unless it asks otherwise.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub working_dir: Option<String>,
}

/// A layer's place on a drive.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub layer: Id,
    pub offset: u64,
}

impl Image {
    /// Lays the layers end to end. A guest's memory holds these offsets, so the rule is part of the format.
    pub fn placements(&self) -> Vec<Placement> {
        let mut end = 0u64;
        let place = |layer: &ImageLayer| {
            let offset = end.next_multiple_of(1 << 20);
            end = offset + layer.size;
            Placement { layer: layer.id.clone(), offset }
        };
        self.layers.iter().map(place).collect()
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Memory {
    /// Lowest first.
    pub layers: Vec<Id>,
    /// The VMM's own record of vCPUs and devices.
    pub state: Id,
    pub platform: Platform,
}

/// What a host must match to run captured memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Platform {
    pub vmm: String,
    pub cpu: String,
}

impl std::fmt::Display for Platform {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "{} on {}", self.vmm, self.cpu)
    }
}
