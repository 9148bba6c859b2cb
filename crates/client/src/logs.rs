//! `aenv logs`.

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde_json::Value;

use crate::connection::{Connection, text};
use crate::lookup;
use crate::output::{as_text, print};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Prints one entry on each line, as text or as JSON.
pub(super) async fn logs(server: &Connection, sandbox: &str, follow: bool, as_table: bool) -> Result<()> {
    let id = lookup::sandbox(server, sandbox).await?;
    let path = ["v2", "sandboxes", &id, "logs"];
    let mut log = server.get(&path).await?;
    let mut printed_until = Timestamp::MIN;
    loop {
        let since = printed_until;
        for entry in log["logs"].as_array().into_iter().flatten() {
            let time: Timestamp = text(entry, "timestamp")?.parse()?;
            if time > since {
                print(&if as_table { line(time, entry)? } else { entry.to_string() })?;
                printed_until = time;
            }
        }
        if !follow {
            return Ok(());
        }
        tokio::time::sleep(POLL_INTERVAL).await;
        log = match server.get(&path).await {
            Err(_) if server.get(&["aenv", "v1", "info"]).await.is_ok() => return Ok(()),
            log => log?,
        };
    }
}

fn line(time: Timestamp, entry: &Value) -> Result<String> {
    Ok(format!("{time:.3}  {:5} {}", text(entry, "level")?, as_text(text(entry, "message")?)))
}
