//! `aenv record`.

use anyhow::Result;
use reqwest::Method;
use serde_json::json;

use crate::cli::Chosen;
use crate::connection::Connection;
use crate::output::{print, print_body};
use crate::{batch, lookup};

pub(super) async fn show(server: &Connection, Chosen { sandbox, selector }: Chosen) -> Result<()> {
    if let Some(sandbox) = sandbox {
        let id = lookup::sandbox_or_ended(server, &sandbox).await?;
        return print(&format!("{:#}", server.get(&["aenv", "v1", "sandboxes", &id, "record"]).await?));
    }
    let request = server.request(Method::POST, &["aenv", "v1", "records"]);
    print_body(server.send(request.json(&json!({"selector": batch::selector(&selector)?}))).await?).await
}
