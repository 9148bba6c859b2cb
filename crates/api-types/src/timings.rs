//! How long the phases of operations take.

use serde::Serialize;
use utoipa::ToSchema;

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Histogram {
    pub operation: &'static str,
    /// `total` is the sum of the others.
    pub phase: &'static str,
    pub count: u64,
    pub sum_ms: f64,
    pub buckets: Vec<Bucket>,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct Bucket {
    pub at_most_ms: f64,
    pub count: u64,
}
