//! The last day's load, latency and failures.

use std::collections::BTreeMap;
use std::time::Duration;

use aenv_control::{Gauge, HISTORY_MINUTES, HistoryOf, Series, Summary};
use axum::Json;
use axum::http::StatusCode;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use crate::extract::Query;
use crate::{Caller, Error, Result};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub(super) struct Wanted {
    /// How far back to go. The default and the most is 1440.
    minutes: Option<u32>,
    /// Only this node of a cluster, by its name or ID. This needs the server's own key.
    node: Option<String>,
    /// Only this project. This needs the server's own key.
    project: Option<String>,
}

#[derive(Serialize, ToSchema)]
pub(super) struct HistoryView {
    now: Timestamp,
    /// Oldest first. A minute is missing if no server ran, or if a project was idle.
    minutes: Vec<Minute>,
}

/// The first three figures are the sums of each node's highest in this minute.
#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Minute {
    at: Timestamp,
    /// Those that have a VM.
    #[serde(skip_serializing_if = "Option::is_none")]
    sandboxes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    promised_bytes: Option<u64>,
    /// What VMs and the servers use. A project has no such figure.
    #[serde(skip_serializing_if = "Option::is_none")]
    used_bytes: Option<u64>,
    /// Those that have succeeded: `create`, `pause`, `resume`, `fork`, `snapshot` and `rollback`.
    operations: BTreeMap<String, Latency>,
    /// How many sandboxes have ended for each reason.
    endings: BTreeMap<String, u64>,
    /// How many requests with a key have failed with a 5xx status.
    errors: u64,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct Latency {
    count: u64,
    mean_ms: f64,
    max_ms: f64,
}

impl Minute {
    fn add(&mut self, series: Series, Summary { samples, total, largest }: Summary) {
        let millis = |micros| Duration::from_micros(micros).div_duration_f64(Duration::from_millis(1));
        match series {
            Series::Gauge(Gauge::Sandboxes) => self.sandboxes = Some(total),
            Series::Gauge(Gauge::PromisedBytes) => self.promised_bytes = Some(total),
            Series::Gauge(Gauge::UsedBytes) => self.used_bytes = Some(total),
            Series::Operation(name) => {
                let latency = Latency {
                    count: samples,
                    mean_ms: millis(total / samples.max(1)),
                    max_ms: millis(largest),
                };
                self.operations.insert(name, latency);
            }
            Series::Ending(reason) => drop(self.endings.insert(reason, samples)),
            Series::ServerError => self.errors = samples,
        }
    }
}

/// Read the last day's load, latency and failures: a project's, or with the server's own key everything's
#[utoipa::path(get, path = "/aenv/v1/history", params(Wanted),
    responses((status = 200, description = "The figures of each minute", body = HistoryView)))]
pub(super) async fn history(caller: Caller, Query(wanted): Query<Wanted>) -> Result<Json<HistoryView>> {
    let of = match (wanted.node, wanted.project) {
        (None, None) => HistoryOf::Default,
        _ if !caller.is_operator() => {
            let message = "a project's key reads only its own history: leave node and project out";
            return Err(Error::new(StatusCode::FORBIDDEN, message));
        }
        (Some(node), None) => HistoryOf::Node(node),
        (None, Some(project)) => HistoryOf::Project(project.try_into()?),
        (Some(_), Some(_)) => {
            return Err(Error::invalid("a history is of a node or of a project: give only one"));
        }
    };
    let span = wanted.minutes.unwrap_or(HISTORY_MINUTES).min(HISTORY_MINUTES);
    let mut minutes = BTreeMap::new();
    for (at, series, summary) in aenv_control::history(&caller, of, span).await? {
        minutes.entry(at).or_insert_with(|| Minute { at, ..Minute::default() }).add(series, summary);
    }
    Ok(Json(HistoryView { now: Timestamp::now(), minutes: minutes.into_values().collect() }))
}
