//! `--selector`: one action on every sandbox that has some metadata.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::cli::Pair;
use crate::connection::Connection;
use crate::output::print_list;
use crate::progress;

pub(super) fn selector(pairs: &[Pair]) -> Result<Value> {
    let mut selector = BTreeMap::new();
    for (key, value) in pairs {
        let earlier = selector.insert(key, value);
        let agrees = earlier.is_none_or(|earlier| earlier == value);
        ensure!(agrees, "no sandbox has two values for {key:?}: run this once for each");
    }
    Ok(json!(selector))
}

pub(super) async fn run(server: &Connection, pairs: &[Pair], mut body: Value, as_table: bool) -> Result<()> {
    body["selector"] = selector(pairs)?;
    let mut results = progress::during("Working", server.post(&["aenv", "v1", "batch"], &body)).await?;
    let (mut total, mut failures) = (0, 0);
    for result in results.as_array_mut().into_iter().flatten() {
        total += 1;
        failures += usize::from(result["result"] == "failed");
        if as_table {
            result["error"] = result["error"]["message"].take();
        }
    }
    print_list(&results, as_table, &[("ID", "sandboxID"), ("RESULT", "result"), ("ERROR", "error")])?;
    ensure!(failures == 0, "{failures} of {total} sandboxes failed: run this again to try those");
    Ok(())
}
