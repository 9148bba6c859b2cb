//! How long each phase of a start or a capture takes. Each reply has its own in `Server-Timing`, and histograms have all.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use aenv_machine::PhaseTimer;
use aenv_sync::lock;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;

/// The buckets' upper bounds, in milliseconds.
const BOUNDS: [f64; 16] = [
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 50.0, 100.0, 250.0, 500.0, 1000.0, 2500.0, 10_000.0, 60_000.0,
];

#[derive(Default)]
pub(crate) struct Timings(Mutex<BTreeMap<(&'static str, &'static str), Histogram>>);

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Histogram {
    pub(crate) operation: &'static str,
    /// `total` is the sum of the others.
    pub(crate) phase: &'static str,
    pub(crate) count: u64,
    pub(crate) sum_ms: f64,
    pub(crate) buckets: Vec<Bucket>,
}

#[derive(Clone, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Bucket {
    pub(crate) at_most_ms: f64,
    pub(crate) count: u64,
}

impl Timings {
    pub(crate) fn reply(
        &self,
        operation: &'static str,
        timer: &PhaseTimer,
        reply: impl IntoResponse,
    ) -> Response {
        let mut histograms = lock(&self.0);
        let mut header = Vec::new();
        for (phase, time) in timer.phases().iter().copied().chain([("total", timer.total())]) {
            let time = time.div_duration_f64(Duration::from_millis(1));
            histograms
                .entry((operation, phase))
                .or_insert_with(|| Histogram::new(operation, phase))
                .add(time);
            header.push(format!("{phase};dur={time:.3}"));
        }
        drop(histograms);
        ([("server-timing", header.join(", "))], reply).into_response()
    }

    pub(crate) fn histograms(&self) -> Vec<Histogram> {
        lock(&self.0).values().cloned().collect()
    }
}

impl Histogram {
    fn new(operation: &'static str, phase: &'static str) -> Self {
        let buckets = BOUNDS.map(|at_most_ms| Bucket { at_most_ms, count: 0 }).into();
        Self { operation, phase, count: 0, sum_ms: 0.0, buckets }
    }

    fn add(&mut self, time: f64) {
        self.count += 1;
        self.sum_ms += time;
        self.buckets
            .iter_mut()
            .filter(|bucket| time <= bucket.at_most_ms)
            .for_each(|bucket| bucket.count += 1);
    }
}
