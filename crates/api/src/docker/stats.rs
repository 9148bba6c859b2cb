//! A container's processes, and what they use.

use std::time::Duration;

use aenv_control::containers::{self, Container, Guest, long_id};
use aenv_guest_protocol::container::{ProcessInfo, STATS_PATH, Stats, TOP_PATH};
use axum::Json;
use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use futures_util::stream;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::config::unsupported;
use super::request::{Named, Parameters};
use crate::{Caller, Result};

const INTERVAL: Duration = Duration::from_secs(1);

/// The columns are those of `ps -ef`.
pub(super) async fn top(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<Json<Value>> {
    if let Some(arguments) = parameters.text("ps_args").filter(|arguments| *arguments != "-ef") {
        return Err(unsupported(&format!("the arguments {arguments:?} for ps")));
    } else if container.is_stopped() {
        return Err(container.not_running().into());
    }
    let processes: Vec<ProcessInfo> = Guest::of(&caller, &container).await?.ask(TOP_PATH, &()).await?;
    let row = |ProcessInfo { user, pid, parent, age, cpu_time, command }| {
        let started = Timestamp::now().checked_sub(age).unwrap_or_default().strftime("%H:%M").to_string();
        let load = cpu_time.as_millis() * 100 / age.as_millis().max(1);
        let seconds = cpu_time.as_secs();
        let time = format!("{:02}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60);
        [user, pid.to_string(), parent.to_string(), load.to_string(), started, "?".into(), time, command]
    };
    let titles = ["UID", "PID", "PPID", "C", "STIME", "TTY", "TIME", "CMD"];
    Ok(Json(json!({"Titles": titles, "Processes": Vec::from_iter(processes.into_iter().map(row))})))
}

type Sample = (Timestamp, Stats);

/// Clients work out the use of the CPU from two samples, so a single reply waits for a second one.
pub(super) async fn stats(
    caller: Caller,
    Named(container): Named,
    parameters: Parameters,
) -> Result<impl IntoResponse> {
    let is_stream = parameters.text("stream").is_none() || parameters.flag("stream");
    let needs_two = !is_stream && !parameters.flag("one-shot") && !container.is_stopped();
    let first = if needs_two { Some(sample(&caller, &container).await?) } else { None };
    let lines = stream::try_unfold((Some(container), first), move |(container, previous)| {
        let caller = caller.clone();
        async move {
            let Some(mut container) = container else { return aenv_control::Result::Ok(None) };
            if previous.is_some() {
                tokio::time::sleep(INTERVAL).await;
                container = match containers::find(&caller, &long_id(container.id())).await {
                    Err(aenv_control::Error::NotFound(_)) if is_stream => return Ok(None),
                    found => found?,
                };
            }
            let current = sample(&caller, &container).await?;
            let line = format!("{}\n", view(&container, &previous.unwrap_or_default(), &current));
            Ok(Some((line, (is_stream.then_some(container), Some(current)))))
        }
    });
    Ok(([(CONTENT_TYPE, "application/json")], Body::from_stream(lines)))
}

async fn sample(caller: &Caller, container: &Container) -> aenv_control::Result<Sample> {
    if container.is_stopped() {
        return Ok(Sample::default());
    }
    Ok((Timestamp::now(), Guest::of(caller, container).await?.ask(STATS_PATH, &()).await?))
}

fn view(container: &Container, (before, previous): &Sample, (now, stats): &Sample) -> Value {
    let cpu = |stats: &Stats| {
        let nanoseconds = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        let (user, system) = (nanoseconds(stats.user_time), nanoseconds(stats.system_time));
        json!({
            "cpu_usage": {"total_usage": user.saturating_add(system), "usage_in_usermode": user, "usage_in_kernelmode": system},
            "system_cpu_usage": nanoseconds(stats.uptime.saturating_mul(stats.cpus)), "online_cpus": stats.cpus,
        })
    };
    json!({
        "id": long_id(container.id()), "name": format!("/{}", container.name), "read": now, "preread": before,
        "cpu_stats": cpu(stats), "precpu_stats": cpu(previous), "pids_stats": {"current": stats.pids}, "blkio_stats": {},
        "memory_stats": {
            "usage": stats.memory_bytes, "max_usage": stats.peak_memory_bytes, "limit": stats.memory_limit,
            "stats": {"inactive_file": stats.inactive_file_bytes},
        },
        "networks": {"eth0": {"rx_bytes": stats.received_bytes, "tx_bytes": stats.sent_bytes}},
    })
}
