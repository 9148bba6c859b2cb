//! Sums over the sandboxes that share a value in their metadata.

use std::collections::BTreeMap;

use aenv_api_types::record::SandboxUsage;
use aenv_control::{Job, JobDetails, Rollout};
use aenv_types::Ended;
use axum::Json;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::Query;
use crate::wire::sandbox::ListedSandbox;
use crate::{Caller, Result};

const MAX_JOBS: usize = 500;

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct JobView {
    value: String,
    sandboxes: u64,
    /// How many are `running`, `paused` and `ended`.
    states: BTreeMap<&'static str, u64>,
    /// How many have ended for each reason.
    reasons: BTreeMap<&'static str, u64>,
    /// A sandbox that runs counts as it was up to a minute ago. The peak is that of the largest.
    usage: SandboxUsage,
    first_started_at: Timestamp,
    last_started_at: Timestamp,
}

impl From<Job> for JobView {
    fn from(Job { value, states, reasons, usage, first_started_at, last_started_at }: Job) -> Self {
        Self {
            value,
            sandboxes: states.values().sum(),
            states,
            reasons,
            usage,
            first_started_at,
            last_started_at,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Grouping {
    /// A key of the metadata; by default `job`.
    #[serde(default = "usual_key")]
    #[param(required = false)]
    key: String,
}

fn usual_key() -> String {
    "job".into()
}

#[derive(Serialize, ToSchema)]
pub(super) struct Jobs {
    /// The one whose last sandbox has started latest comes first.
    jobs: Vec<JobView>,
    /// Whether the list was cut to 500.
    truncated: bool,
}

/// Sum up the sandboxes that have each value of a metadata key
#[utoipa::path(get, path = "/aenv/v1/jobs", params(Grouping),
    responses((status = 200, description = "Their counts and usage, with those that have ended", body = Jobs)))]
pub(super) async fn list_jobs(
    caller: Caller,
    Query(Grouping { key }): Query<Grouping>,
) -> Result<Json<Jobs>> {
    let jobs = aenv_control::jobs(&caller.records, &key).await?;
    Ok(Json(Jobs {
        truncated: jobs.len() > MAX_JOBS,
        jobs: jobs.into_iter().take(MAX_JOBS).map(Into::into).collect(),
    }))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Value {
    value: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct JobDetailsView {
    #[serde(flatten)]
    job: JobView,
    /// The 10 that have had a VM for longest.
    slowest: Vec<RolloutView>,
    /// Up to 50 that have met a fault or have ended for another reason than `killed`: first the lost, and then the newest.
    failed: Vec<RolloutView>,
}

#[derive(Serialize, ToSchema)]
struct RolloutView {
    sandbox: ListedSandbox,
    usage: SandboxUsage,
}

impl From<Rollout> for RolloutView {
    fn from((sandbox, termination): Rollout) -> Self {
        let usage = SandboxUsage::from(&*sandbox.usage);
        match termination {
            Some(termination) => Self { sandbox: Ended { sandbox, termination }.into(), usage },
            None => Self { sandbox: sandbox.into(), usage },
        }
    }
}

/// Sum up the sandboxes that have one value of a metadata key, and list the slowest and the failed
#[utoipa::path(get, path = "/aenv/v1/job", params(Grouping, Value),
    responses((status = 200, description = "The job", body = JobDetailsView)))]
pub(super) async fn describe_job(
    caller: Caller,
    Query(Grouping { key }): Query<Grouping>,
    Query(Value { value }): Query<Value>,
) -> Result<Json<JobDetailsView>> {
    let JobDetails { job, slowest, failed } = aenv_control::job(&caller.records, &key, &value).await?;
    let views = |rollouts: Vec<Rollout>| rollouts.into_iter().map(Into::into).collect();
    Ok(Json(JobDetailsView { job: job.into(), slowest: views(slowest), failed: views(failed) }))
}
