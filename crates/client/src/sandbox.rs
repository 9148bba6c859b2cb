//! Listing sandboxes, and acting on them one by one.

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cli::{DEFAULT_TIMEOUT, Pair};
use crate::connection::{Connection, text};
use crate::output::{SIZE_COLUMNS, print, print_list};
use crate::{lookup, progress};

/// Posts to one of a sandbox's routes.
pub(super) async fn act(server: &Connection, sandbox: &str, route: &str, request: Value) -> Result<Value> {
    let id = lookup::sandbox(server, sandbox).await?;
    progress::during(&id, server.post(&["sandboxes", &id, route], &request)).await
}

pub(super) async fn list(server: &Connection, all: bool, metadata: &[Pair], as_table: bool) -> Result<()> {
    let first = [("ID", "sandboxID"), ("STATE", "state"), ("TEMPLATE", "alias")];
    let mut columns = [&first[..], &SIZE_COLUMNS, &[("STARTED", "startedAt"), ("UNTIL", "endAt")]].concat();
    columns.extend(all.then_some(("REASON", "reason")));
    // The server decodes each key and value once more than a form needs, as E2B's SDKs expect.
    let pairs = metadata.iter().map(|(key, value)| (key.replace('%', "%25"), value.replace('%', "%25")));
    let metadata = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
    let path: &[&str] = if all { &["aenv", "v1", "sandboxes"] } else { &["v2", "sandboxes"] };
    print_list(&server.get_all(path, &[("metadata", &metadata)]).await?, as_table, &columns)
}

pub(super) async fn resume(
    server: &Connection,
    sandbox: &str,
    timeout: Option<u32>,
    memory: bool,
) -> Result<()> {
    let id = lookup::sandbox(server, sandbox).await?;
    let described = server.get(&["sandboxes", &id]).await?;
    if described["state"] != "paused" && timeout.is_none() {
        return Ok(());
    }
    let timeout =
        timeout.map(u64::from).or(described["secondsLeft"].as_u64()).unwrap_or(DEFAULT_TIMEOUT.into());
    act(server, &id, "connect", json!({"timeout": timeout, "memory": memory})).await.map(drop)
}

pub(super) async fn fork(server: &Connection, sandbox: &str, count: u32, timeout: u32) -> Result<()> {
    let children = act(server, sandbox, "fork", json!({"count": count, "timeout": timeout})).await?;
    let mut failures = Vec::new();
    for child in children.as_array().into_iter().flatten() {
        match text(&child["sandbox"], "sandboxID") {
            Ok(id) => print(id)?,
            Err(_) => failures.push(text(&child["error"], "message")?),
        }
    }
    ensure!(failures.is_empty(), "{} of {count} forks failed: {}", failures.len(), failures[0]);
    Ok(())
}

/// Goes on after a failure, as `rm` does.
pub(super) async fn delete(server: &Connection, sandboxes: &[String]) -> Result<()> {
    let mut failures = Vec::new();
    for sandbox in sandboxes {
        let deleted = async { server.delete(&["sandboxes", &lookup::sandbox(server, sandbox).await?]).await };
        failures.extend(deleted.await.err().map(|error| format!("{error:#}")));
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}
