//! Histograms of how long each phase of a start or a capture has taken on this node.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use aenv_api_types::{Bucket, Histogram};
use aenv_machine::PhaseTimer;
use aenv_sync::lock;

/// The buckets' upper bounds, in milliseconds.
const BOUNDS: [f64; 16] = [
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 50.0, 100.0, 250.0, 500.0, 1000.0, 2500.0, 10_000.0, 60_000.0,
];

#[derive(Default)]
pub struct Timings(Mutex<BTreeMap<(&'static str, &'static str), Histogram>>);

impl Timings {
    pub fn record(&self, operation: &'static str, timer: &PhaseTimer) {
        let mut histograms = lock(&self.0);
        for (phase, time) in phase_millis(timer) {
            let histogram = histograms.entry((operation, phase)).or_insert_with(|| {
                let buckets = BOUNDS.map(|at_most_ms| Bucket { at_most_ms, count: 0 }).into();
                Histogram { operation, phase, count: 0, sum_ms: 0.0, buckets }
            });
            histogram.count += 1;
            histogram.sum_ms += time;
            for bucket in &mut histogram.buckets {
                bucket.count += u64::from(time <= bucket.at_most_ms);
            }
        }
    }

    pub fn histograms(&self) -> Vec<Histogram> {
        lock(&self.0).values().cloned().collect()
    }
}

/// Each phase's time in milliseconds, and then that of all of them as `total`.
pub fn phase_millis(timer: &PhaseTimer) -> impl Iterator<Item = (&'static str, f64)> {
    let phases = timer.phases().iter().copied().chain([("total", timer.total())]);
    phases.map(|(phase, time)| (phase, time.div_duration_f64(Duration::from_millis(1))))
}
