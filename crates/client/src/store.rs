//! `aenv store`.

use anyhow::{Result, ensure};
use serde_json::json;

use crate::cli::StoreCommand;
use crate::connection::Connection;
use crate::output::print;
use crate::progress;

pub(super) async fn command(server: &Connection, command: StoreCommand) -> Result<()> {
    let post = async |job, request| {
        progress::during("Reading the store", server.post(&["aenv", "v1", "store", job], &request)).await
    };
    let report = match command {
        StoreCommand::Status => server.get(&["aenv", "v1", "store"]).await?,
        StoreCommand::Gc { grace } => post("gc", json!({"grace": grace})).await?,
        StoreCommand::Check { deep } => post("check", json!({"deep": deep})).await?,
        StoreCommand::Reindex => post("reindex", json!({})).await?,
        StoreCommand::Forget => post("forget", json!({})).await?,
    };
    print(&serde_json::to_string_pretty(&report)?)?;
    if ["templates", "sandboxes"].iter().any(|adopted| report[adopted].as_u64() > Some(0)) {
        eprintln!(
            "Their data is also kept for the server that had them. If that is lost for good, run `aenv store forget`."
        );
    }
    let damaged = report["damaged"].as_u64().unwrap_or(0);
    ensure!(
        damaged == 0,
        "{damaged} templates or sandboxes are damaged: unless `aenv store check` names another remedy, delete them, \
         or restore their objects from a backup"
    );
    Ok(())
}
