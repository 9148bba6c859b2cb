//! Runs a container's health check.

use std::convert::Infallible;

use aenv_guest_protocol::container::{Health, HealthCheck, HealthResult, Program};
use tokio::time::{Instant, sleep};

use super::spawn::{Run, Watch};
use super::streams::Attached;
use crate::os::since_epoch;

const MAX_RESULTS: usize = 5;
const MAX_OUTPUT: usize = 4096;

/// Returns at once if there is no check. A result that changes nothing but the log is not reported.
pub(super) async fn monitor(
    run: &Run,
    is_frozen: impl Fn() -> bool,
    report: impl Fn(Health),
) -> Option<Infallible> {
    let check = run.spec.health_check.as_ref()?;
    let began = Instant::now();
    let mut health = Health::default();
    loop {
        let is_starting =
            |health: &Health| health.is_healthy.is_none() && began.elapsed() < check.start_period;
        sleep(if is_starting(&health) { check.start_interval } else { check.interval }).await;
        if is_frozen() {
            continue;
        }
        let is_excused = is_starting(&health);
        let result = probe(run, check).await;
        let before = (health.is_healthy, health.failing_streak.min(check.retries));
        if result.exit_code == 0 {
            health.is_healthy = Some(true);
            health.failing_streak = 0;
        } else if !is_excused {
            health.failing_streak += 1;
            if health.failing_streak >= check.retries {
                health.is_healthy = Some(false);
            }
        }
        health.log.drain(..health.log.len().saturating_sub(MAX_RESULTS - 1));
        health.log.push(result);
        if before != (health.is_healthy, health.failing_streak.min(check.retries)) {
            report(health.clone());
        }
    }
}

async fn probe(run: &Run, check: &HealthCheck) -> HealthResult {
    let start = since_epoch();
    let program = Program { argv: check.argv.clone(), ..Program::default() };
    let (exit_code, output) = match run.exec(&program, Watch { time: Some(check.timeout), result: None }) {
        Ok((process, _)) => {
            let reader = Attached::at(&process, 0).output;
            let mut output = Vec::new();
            while let Some((_, bytes)) = reader.next().await {
                output.extend(bytes.iter().take(MAX_OUTPUT - output.len()));
            }
            match process.transcript.ending().filter(|ending| !ending.timed_out) {
                Some(ending) => (ending.exit.shell_status().into(), String::from_utf8_lossy(&output).into()),
                None => (-1, format!("Health check exceeded timeout ({:?})", check.timeout)),
            }
        }
        Err(failure) => (-1, failure.message),
    };
    HealthResult { start, end: since_epoch(), exit_code, output }
}
