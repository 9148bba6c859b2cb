//! Keeping the last day's figures, and reading them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use aenv_catalog::{Gauge, Scope, Series, Summary};
use aenv_sync::blocking;
use aenv_types::{NodeId, Project};
use jiff::Timestamp;

use crate::{Control, Error, ProjectControl, Result};

/// A crash loses the figures of this last moment.
const SAMPLE_INTERVAL: Duration = Duration::from_secs(5);
/// In a large cluster most nodes write only this often.
const MAX_WRITE_INTERVAL: Duration = Duration::from_secs(60);
const FORGET_INTERVAL: Duration = Duration::from_secs(600);

/// Runs for as long as this process serves.
pub async fn keep_history(control: Arc<Control>) {
    let Control { history, catalog, .. } = &*control;
    let mut levels_begin_at = None;
    let mut written = Instant::now();
    let mut forgotten = Instant::now();
    // A failure of the catalog is met again in the next round.
    loop {
        tokio::time::sleep(SAMPLE_INTERVAL).await;
        if levels_begin_at.is_none() {
            levels_begin_at = history.levels_begin_at().await.ok();
        }
        if levels_begin_at.is_some_and(|begin| begin <= Timestamp::now()) {
            let control = control.clone();
            let _ = blocking(move || add_levels(&control)).await;
        }
        let has_turn = catalog.has_polling_turn();
        if has_turn || written.elapsed() >= MAX_WRITE_INTERVAL {
            written = Instant::now();
            let _ = history.flush().await;
        }
        if has_turn && forgotten.elapsed() >= FORGET_INTERVAL {
            forgotten = Instant::now();
            let _ = history.forget_old(Timestamp::now()).await;
        }
    }
}

fn add_levels(Control { history, sandboxes, machines, .. }: &Control) -> std::io::Result<()> {
    let running = sandboxes.running_sizes();
    let mut by_project = HashMap::<Option<&Project>, (u64, u64)>::from([(None, (0, 0))]);
    for (project, shape) in &running {
        for scope in [None, Some(project)] {
            let (count, bytes) = by_project.entry(scope).or_default();
            *count += 1;
            *bytes += u64::from(shape.memory_mib) << 20;
        }
    }
    let now = Timestamp::now();
    for (project, (count, bytes)) in by_project {
        history.add_level(project, Gauge::Sandboxes, count, now);
        history.add_level(project, Gauge::PromisedBytes, bytes, now);
    }
    let memory = machines.memory_use();
    history.add_level(None, Gauge::UsedBytes, memory.private + memory.servers, now);
    Ok(())
}

/// Whose history is wanted. By default it is the key's project's, and for the server's own key everything's.
pub enum HistoryOf {
    Default,
    /// By its name or ID. One that has left the cluster needs its whole ID.
    Node(String),
    Project(Project),
}

pub async fn history(
    project: &ProjectControl,
    of: HistoryOf,
    minutes: u32,
) -> Result<Vec<(Timestamp, Series, Summary)>> {
    let control = &project.control;
    let scope = match of {
        _ if !project.is_operator() => Scope::Project(project.records.project().clone()),
        HistoryOf::Default => Scope::All,
        HistoryOf::Project(project) => Scope::Project(project),
        HistoryOf::Node(name) => match control.nodes()?.find(&name).await {
            Ok(node) => Scope::Node(node.id),
            Err(missing @ Error::NotFound(_)) => {
                let Ok(id) = NodeId::try_from(name) else { return Err(missing) };
                let rows = control.history.read(&Scope::Node(id), minutes).await?;
                return if rows.is_empty() { Err(missing) } else { Ok(rows) };
            }
            Err(error) => return Err(error),
        },
    };
    Ok(control.history.read(&scope, minutes).await?)
}
