//! Builds, which take a plan.

use aenv_build_plan::Plan;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Resources;

#[derive(Serialize, Deserialize, ToSchema)]
pub struct NewBuild {
    pub name: String,
    /// Stages and their steps, as `aenv build` makes them of a Dockerfile.
    #[schema(value_type = Object)]
    pub plan: Plan,
    #[serde(flatten)]
    pub resources: Resources,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum BuildStatus {
    Waiting,
    Building,
    Ready,
    Error,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct BuildView {
    /// Its template's too, once it is ready.
    pub id: String,
    pub names: Vec<String>,
    pub status: BuildStatus,
    /// Where it is, or failed: a step's place, `base` or `finalize`.
    pub place: Option<String>,
    /// Why it failed.
    pub message: Option<String>,
    /// Up to 1000, from the offset. The log is at its end when the build has ended and there are none.
    pub lines: Vec<String>,
}
