//! Sums over jobs. A job is the sandboxes that have the same value for one key of their metadata, ended ones included.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use aenv_api_types::record::SandboxUsage;
use aenv_catalog::{Fragment, Prefilter};
use aenv_types::{Reason, Sandbox, Termination};
use jiff::Timestamp;

use crate::{Error, Records, Result};

const MAX_SLOWEST: usize = 10;
const MAX_FAILED: usize = 50;

pub struct Job {
    pub value: String,
    pub states: BTreeMap<&'static str, u64>,
    pub reasons: BTreeMap<&'static str, u64>,
    pub usage: SandboxUsage,
    pub first_started_at: Timestamp,
    pub last_started_at: Timestamp,
}

/// A sandbox, and why it has ended if it has.
pub type Rollout = (Sandbox, Option<Termination>);

pub struct JobDetails {
    pub job: Job,
    /// Those that have had a VM for longest.
    pub slowest: Vec<Rollout>,
    /// Those that have met a fault, or that something else than their client has ended. Lost ones come first.
    pub failed: Vec<Rollout>,
}

impl Job {
    fn new(value: &str) -> Self {
        Self {
            value: value.into(),
            states: BTreeMap::new(),
            reasons: BTreeMap::new(),
            usage: SandboxUsage::default(),
            first_started_at: Timestamp::MAX,
            last_started_at: Timestamp::MIN,
        }
    }

    fn add(&mut self, (sandbox, termination): &Rollout) {
        *self.states.entry(sandbox.state_name(termination.is_some())).or_default() += 1;
        termination.iter().for_each(|it| *self.reasons.entry(it.reason.name()).or_default() += 1);
        self.usage.add(&SandboxUsage::from(&*sandbox.usage));
        self.first_started_at = self.first_started_at.min(sandbox.started_at);
        self.last_started_at = self.last_started_at.max(sandbox.started_at);
    }
}

/// The job whose last sandbox has started latest comes first.
pub async fn jobs(records: &Records, key: &str) -> Result<Vec<Job>> {
    let mut jobs = HashMap::<String, Job>::new();
    each_rollout(records, Fragment::Key(key), |rollout| {
        if let Some(value) = rollout.0.settings.metadata.get(key) {
            jobs.entry(value.clone()).or_insert_with(|| Job::new(value)).add(&rollout);
        }
    })
    .await?;
    let mut jobs = Vec::from_iter(jobs.into_values());
    jobs.sort_by_key(|job| Reverse(job.last_started_at));
    Ok(jobs)
}

pub async fn job(records: &Records, key: &str, value: &str) -> Result<JobDetails> {
    let mut details = JobDetails { job: Job::new(value), slowest: Vec::new(), failed: Vec::new() };
    each_rollout(records, Fragment::Pair(key, value), |rollout| {
        if rollout.0.settings.metadata.get(key).is_none_or(|own| own != value) {
            return;
        }
        details.job.add(&rollout);
        keep_first(&mut details.slowest, &rollout, MAX_SLOWEST, |(it, _)| Reverse(it.usage.running_millis));
        if failure(&rollout).is_some() {
            keep_first(&mut details.failed, &rollout, MAX_FAILED, |it| {
                (failure(it) != Some(Reason::Lost), Reverse(it.0.started_at))
            });
        }
    })
    .await?;
    if details.job.states.is_empty() {
        return Err(Error::NotFound(format!("no sandbox has the metadata {key}={value}: see `aenv list`")));
    }
    Ok(details)
}

fn failure((sandbox, termination): &Rollout) -> Option<Reason> {
    let reason = termination.as_ref().map(|it| it.reason).or(sandbox.fault.as_ref().map(|_| Reason::Lost));
    reason.filter(|reason| *reason != Reason::Killed)
}

/// Adds `rollout` to a sorted list if it is among the first `limit`.
fn keep_first<K: Ord>(
    sorted: &mut Vec<Rollout>,
    rollout: &Rollout,
    limit: usize,
    key: impl Fn(&Rollout) -> K,
) {
    let place = sorted.partition_point(|other| key(other) <= key(rollout));
    if place < limit {
        sorted.insert(place, rollout.clone());
        sorted.truncate(limit);
    }
}

/// A sandbox that ends meanwhile is visited once, as it was before.
async fn each_rollout(
    records: &Records,
    fragment: Fragment<'_>,
    mut visit: impl FnMut(Rollout),
) -> Result<()> {
    let prefilter = Prefilter::default().and([fragment]);
    let mut seen = HashSet::new();
    let living = |sandbox: Sandbox| {
        seen.insert(sandbox.id.clone());
        visit((sandbox, None));
        true
    };
    records.each_sandbox(None, &prefilter, living).await?;
    records
        .each_ended(&prefilter, |ended| {
            if !seen.contains(&ended.sandbox.id) {
                visit((ended.sandbox, Some(ended.termination)));
            }
            true
        })
        .await
}
