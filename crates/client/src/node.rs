//! `aenv node` and `aenv move`.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cli::NodeCommand;
use crate::connection::Connection;
use crate::output::{print, print_list};
use crate::{lookup, progress};

pub(super) async fn command(server: &Connection, command: NodeCommand, as_table: bool) -> Result<()> {
    match command {
        NodeCommand::List => {
            let columns = [
                ("ID", "nodeID"),
                ("NAME", "name"),
                ("STATE", "state"),
                ("VMS", "vms"),
                ("FREE", "freeBytes"),
                ("URL", "url"),
                ("VERSION", "version"),
            ];
            print_list(&server.get(&["aenv", "v1", "nodes"]).await?, as_table, &columns)
        }
        NodeCommand::Drain { node } => {
            let path = ["aenv", "v1", "nodes", &node, "drain"];
            let report = progress::during("Moving sandboxes", server.post(&path, &json!({}))).await?;
            print(&serde_json::to_string_pretty(&report)?)?;
            let failed = report["failed"].as_object().map_or(0, serde_json::Map::len);
            ensure!(failed == 0, "{failed} sandboxes did not move: mend the cause, and drain again");
            Ok(())
        }
        NodeCommand::Undrain { node } => server.delete(&["aenv", "v1", "nodes", &node, "drain"]).await,
    }
}

pub(super) async fn move_sandbox(server: &Connection, sandbox: &str, node: &str) -> Result<()> {
    // Another project's sandbox is not in this key's lists, so it must be given by its whole ID.
    let id = lookup::sandbox(server, sandbox).await.unwrap_or_else(|_| sandbox.into());
    let path = ["aenv", "v1", "sandboxes", &id, "move"];
    progress::during(&id, server.post(&path, &json!({"node": node}))).await.map(drop)
}
