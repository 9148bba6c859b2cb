//! The lineage of sandboxes, forks and snapshots.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Tree {
    /// Oldest first. Each one's parent is among them.
    pub nodes: Vec<TreeNode>,
    /// Only the newest 10,000 of a kind are here.
    pub truncated: bool,
}

#[derive(Clone, Default, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct TreeNode {
    pub id: String,
    /// `template`, `sandbox`, `fork`, `snapshot`, or `gone` for one that is deleted or forgotten.
    pub kind: String,
    /// A snapshot's is the last one that its sandbox took or was rolled back to, or else that sandbox.
    #[serde(rename = "parentID")]
    pub parent: Option<String>,
    pub names: Vec<String>,
    /// Of a sandbox or a fork: `running`, `paused` or `ended`.
    pub state: Option<String>,
    /// Of a sandbox or a fork: where its last rollback went.
    pub rolled_back_to: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub created_at: Option<Timestamp>,
}
