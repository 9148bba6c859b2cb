//! What sandboxes use, as their own kernels count it.

use std::collections::BTreeMap;

use aenv_control::parse_sandbox_id;
use aenv_types::SandboxId;
use axum::Json;
use futures_util::future::join_all;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::{Query, SandboxPath};
use crate::{Caller, Error, Result};

const MAX_SANDBOXES: usize = 100;

/// Sizes are in bytes.
#[derive(Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct Metric {
    timestamp: Timestamp,
    timestamp_unix: i64,
    cpu_count: u32,
    cpu_used_pct: f32,
    mem_used: u64,
    mem_cache: u64,
    mem_total: u64,
    disk_used: u64,
    disk_total: u64,
}

async fn history(caller: &Caller, id: &SandboxId) -> Result<Vec<Metric>> {
    let sandbox = caller.sandboxes.get(id).await?;
    if let Some(metrics) = caller.ask_owner(&sandbox, &format!("/sandboxes/{id}/metrics")).await {
        return Ok(metrics?);
    }
    let cpu_count = aenv_types::Size::within(sandbox.settings.size, sandbox.settings.shape).vcpus;
    let samples = caller.sandboxes.usage(id).await?.into_iter().map(|(timestamp, usage)| Metric {
        timestamp,
        timestamp_unix: timestamp.as_second(),
        cpu_count,
        cpu_used_pct: usage.cpu_percent.clamp(0.0, 100.0),
        mem_used: usage.memory_allocated.unwrap_or(usage.memory_used),
        mem_cache: usage.memory_cached,
        mem_total: usage.memory_total,
        disk_used: usage.disk_used,
        disk_total: usage.disk_total,
    });
    Ok(samples.collect())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Period {
    /// In Unix seconds.
    start: Option<i64>,
    /// In Unix seconds.
    end: Option<i64>,
}

/// Read a running sandbox's metrics of the last hour
#[utoipa::path(get, path = "/sandboxes/{id}/metrics", params(Period),
    responses((status = 200, description = "A sample for every five seconds, and one for now", body = Vec<Metric>)))]
pub(super) async fn metrics(
    caller: Caller,
    SandboxPath(id): SandboxPath,
    Query(period): Query<Period>,
) -> Result<Json<Vec<Metric>>> {
    let mut metrics = history(&caller, &id).await?;
    let period = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    metrics.retain(|metric| period.contains(&metric.timestamp_unix));
    Ok(Json(metrics))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Selection {
    /// Up to 100, with commas between.
    sandbox_ids: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct LatestMetrics {
    sandboxes: BTreeMap<String, Metric>,
}

/// Read the present metrics of several sandboxes
#[utoipa::path(get, path = "/sandboxes/metrics", params(Selection),
    responses((status = 200, description = "Those of the ones that run and answer", body = LatestMetrics)))]
pub(super) async fn latest_metrics(
    caller: Caller,
    Query(selection): Query<Selection>,
) -> Result<Json<LatestMetrics>> {
    let ids: Vec<_> = selection.sandbox_ids.split(',').flat_map(parse_sandbox_id).collect();
    if ids.len() > MAX_SANDBOXES {
        return Err(Error::invalid(format!(
            "sandbox_ids is over the limit of {MAX_SANDBOXES}: ask in parts"
        )));
    }
    let latest = ids.iter().map(async |id| Some((id.to_string(), history(&caller, id).await.ok()?.pop()?)));
    Ok(Json(LatestMetrics { sandboxes: join_all(latest).await.into_iter().flatten().collect() }))
}
