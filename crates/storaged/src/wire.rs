//! What client and server say over the socket: one line of JSON each way, per connection.
//!
//! A running volume server may be older than its client, so changes here must be additions. A request is sent
//! again if its server dies, so each must bear that.

use std::ops::Range;
use std::path::{Path, PathBuf};

use aenv_host::Mapping;
use aenv_store::CacheReport;
use aenv_types::{Added, Id, Placement};
use serde::{Deserialize, Serialize};

/// Begins the text of a failure that is only an outage.
pub(crate) const OUTAGE: &str = "the store or a registry is not available: ";

pub(crate) fn socket_in(directory: &Path) -> PathBuf {
    directory.join("socket")
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Status,
    Attach {
        owner: Id,
        volumes: Attach,
    },
    /// Does with the pages that a VMM has written what [`Files::changes`] would, with fewer copies.
    CopyChanges {
        owner: Id,
        memory: Mapping,
    },
    Seal {
        owner: Id,
    },
    Detach {
        owner: Id,
    },
    /// Gives up the memory files that [`Attach::keep_memory`] has kept, except those of these stacks.
    KeepOnlyMemories(Vec<Vec<Id>>),
    /// What has gone wrong with each owner's volumes, if anything has.
    Faults,
    /// Whether a request to the owner's volumes has been waiting for long.
    IsStalled {
        owner: Id,
    },
    /// Answered once staging has room for an import.
    WaitForRoom,
    /// For another node. Its answer is no JSON: see [`crate::neighbours`].
    ReadLayer {
        layer: Id,
        range: Range<u64>,
    },
    Shutdown,
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub export: DiskExport,
    pub owners: Vec<Id>,
    #[serde(default)]
    pub cache: CacheReport,
    #[serde(default)]
    pub draft_bytes: u64,
    /// Reads and writes that wait for a fetch or for room.
    #[serde(default)]
    pub pending_requests: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Sealed {
    #[serde(flatten)]
    pub layers: Layers,
    #[serde(default)]
    pub added: Added,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum DiskExport {
    Ublk,
    Fuse,
}

impl std::fmt::Display for DiskExport {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str(if *self == Self::Ublk { "ublk" } else { "fuse" })
    }
}

/// Requests to a VM's volumes that have failed for good.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Fault {
    pub harm: Harm,
    pub count: u64,
    /// Of the last.
    pub cause: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Harm {
    /// The volume is shared, and the request may have been another VM's.
    Possible,
    /// The VM must not run on.
    Fatal,
}

/// One VM's three volumes.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attach {
    pub image: Vec<Placement>,
    pub layers: Layers,
    pub disk_size: u64,
    pub memory_size: u64,
    /// Keeps the memory file, and so its page cache, after its last VM is gone. For blanks, which every start needs.
    pub keep_memory: bool,
}

/// The stacks of the two writable volumes, lowest layer first.
#[derive(Clone, Serialize, Deserialize)]
pub struct Layers {
    pub disk: Vec<Id>,
    pub memory: Vec<Id>,
}

#[derive(Serialize, Deserialize)]
pub struct Files {
    pub image: PathBuf,
    pub disk: PathBuf,
    /// Memory as it was attached, to map privately. All who attach the same layers get the same file.
    pub memory: PathBuf,
    /// Takes memory's pages at a capture, and keeps those that changed.
    pub changes: PathBuf,
}
