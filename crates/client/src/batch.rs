//! `--selector`: one action on every sandbox that has some metadata.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use crate::connection::Connection;
use crate::output::print_list;
use crate::progress;

pub(super) async fn run(
    server: &Connection,
    pairs: Vec<(String, String)>,
    mut request: Value,
    as_table: bool,
) -> Result<()> {
    let mut selector = BTreeMap::new();
    for (key, value) in &pairs {
        let earlier = selector.insert(key, value);
        ensure!(
            earlier.is_none_or(|it| it == value),
            "no sandbox has two values for {key:?}: run this once for each"
        );
    }
    request["selector"] = json!(selector);
    let mut results = progress::during("Working", server.post(&["aenv", "v1", "batch"], &request)).await?;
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
