//! A start from a clean template, with chosen changes.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A pattern is a glob, and covers all that is within what it matches. Unless it starts with `/`, it matches at any depth.
#[derive(Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Changes {
    /// The snapshot whose changed files are copied.
    #[serde(rename = "snapshotID")]
    pub snapshot: String,
    /// By default everything.
    pub include: Option<Vec<String>>,
    pub exclude: Option<Vec<String>>,
}
