//! The lineage of sandboxes, forks and snapshots.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Tree {
    /// The nodes, oldest first. Each node's parent is in the list too.
    pub nodes: Vec<TreeNode>,
    /// Whether the list was cut to the newest 10,000 nodes of a kind.
    pub truncated: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TreeNode {
    pub id: String,
    /// `template`, `sandbox`, `fork`, `snapshot`, or `gone` for one that is deleted or forgotten.
    pub kind: String,
    /// A snapshot's parent is the last snapshot that its sandbox took or was rolled back to, or else that sandbox.
    #[serde(rename = "parentID")]
    pub parent: Option<String>,
    pub names: Vec<String>,
    /// For a sandbox or a fork: `running`, `paused` or `ended`.
    pub state: Option<String>,
    /// Why it has ended, if it has.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// For a sandbox or a fork: the snapshot of its last rollback.
    pub rolled_back_to: Option<String>,
    pub created_at: Option<Timestamp>,
}
