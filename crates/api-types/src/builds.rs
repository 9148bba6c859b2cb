//! The requests and replies of builds.

use aenv_build_plan::Plan;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::resources::Resources;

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
    /// The build's ID, which is also its template's once it is ready.
    pub id: String,
    pub names: Vec<String>,
    pub status: BuildStatus,
    /// Where the build is, or where it failed: a step's place, `base` or `finalize`.
    pub place: Option<String>,
    /// Why the build failed.
    pub message: Option<String>,
    #[serde(default, rename = "createdAt")]
    pub created_at: jiff::Timestamp,
    /// Up to 1000 lines of the log, from the offset. The log is complete when the build has ended and this is empty.
    pub lines: Vec<String>,
}
