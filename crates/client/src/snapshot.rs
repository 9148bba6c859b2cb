//! `aenv snapshot`, `aenv template ls`, `aenv rollback` and `aenv diff`.

use std::time::Duration;

use aenv_image::{Export, Reference, Registries};
use aenv_sync::blocking;
use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use crate::cli::Diff;
use crate::connection::{Connection, text};
use crate::output::{SIZE_COLUMNS, print, print_body, print_list};
use crate::sandbox::act;
use crate::{login, lookup, progress};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(super) async fn create(server: &Connection, sandbox: &str, request: Value, wait: bool) -> Result<()> {
    let snapshot = act(server, sandbox, "snapshots", request).await?;
    let id = text(&snapshot, "snapshotID")?;
    print(id)?;
    if wait { progress::during("Uploading", wait_until_durable(server, id)).await } else { Ok(()) }
}

async fn wait_until_durable(server: &Connection, id: &str) -> Result<()> {
    let mut has_warned = false;
    while server.get(&["aenv", "v1", "templates", id]).await?["durable"] != true {
        // Only the operator's key may ask why.
        if !has_warned
            && let Ok(store) = server.get(&["aenv", "v1", "store"]).await
            && let Some(cause) = store["uploadError"].as_str()
        {
            eprintln!("Still waiting, because uploads fail: {cause}");
            has_warned = true;
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    Ok(())
}

pub(super) async fn list_templates(server: &Connection, as_table: bool) -> Result<()> {
    let first = [("ID", "templateID"), ("NAMES", "names"), ("KIND", "kind")];
    let templates = server.get_all(&["aenv", "v1", "templates"], &[("order", "asc")]).await?;
    print_list(&templates, as_table, &[&first[..], &SIZE_COLUMNS, &[("CREATED", "createdAt")]].concat())
}

pub(super) async fn list(server: &Connection, as_table: bool) -> Result<()> {
    let snapshots =
        server.get_all(&["aenv", "v1", "templates"], &[("snapshots", "true"), ("order", "asc")]).await?;
    let columns = [
        ("ID", "templateID"),
        ("NAMES", "names"),
        ("DURABLE", "durable"),
        ("MEMORY", "memoryBytes"),
        ("DISK", "diskBytes"),
        ("CREATED", "createdAt"),
    ];
    print_list(&snapshots, as_table, &columns)
}

pub(super) async fn roll_back(server: &Connection, sandbox: &str, snapshot: &str) -> Result<()> {
    let id = lookup::sandbox(server, sandbox).await?;
    let snapshot = lookup::template(server, snapshot).await?;
    let path = ["aenv", "v1", "sandboxes", &id, "rollback"];
    let request = json!({"snapshotID": snapshot});
    progress::during(&id, server.post(&path, &request)).await.map(drop)
}

pub(super) async fn diff(server: &Connection, request: Diff, as_table: bool) -> Result<()> {
    let first = lookup::template(server, &request.snapshot).await?;
    let (from, id) = match &request.later_snapshot {
        Some(later) => (Some(first), lookup::template(server, later).await?),
        None => (None, first),
    };
    let route = if request.patch { "patch" } else { "diff" };
    let call = server.request(Method::GET, &["aenv", "v1", "templates", &id, route]);
    let call = call.query(&[("from", from), ("path", request.path)]).query(&[("runCopy", request.run_copy)]);
    let response = progress::during("Comparing", server.send(call)).await?;
    if request.patch {
        return print_body(response).await;
    }
    let changes = response.json().await?;
    let columns = [("CHANGE", "change"), ("TYPE", "type"), ("IN", "aspects"), ("PATH", "path")];
    print_list(&changes, as_table, &columns)
}

pub(super) async fn export(server: &Connection, snapshot: &str, target: &str, insecure: bool) -> Result<()> {
    let export = match target.strip_prefix("oci:") {
        Some(layout) => {
            let (directory, tag) =
                layout.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((layout, "latest"));
            let export = download(server, snapshot).await?;
            export
                .write_layout(directory.as_ref(), tag)
                .with_context(|| format!("cannot write {directory}"))?;
            export
        }
        None => {
            let reference: Reference = target.parse()?;
            let registries = Registries {
                insecure: insecure.then(|| reference.registry.clone()).into_iter().collect(),
                certificates: Some(Registries::DOCKERS_CERTIFICATES.into()),
                ..Registries::default()
            };
            let login = login::find(&reference.registry).await?;
            let export = download(server, snapshot).await?;
            progress::during("Pushing", export.push(&registries, &reference, login)).await?;
            export
        }
    };
    print(&export.digest().to_string())
}

async fn download(server: &Connection, snapshot: &str) -> Result<Export> {
    let id = lookup::template(server, snapshot).await?;
    let settings = serde_json::from_value(server.get(&["aenv", "v1", "templates", &id, "config"]).await?)?;
    let bar = progress::bytes("Reading", None);
    let response =
        server.send(server.request(Method::GET, &["aenv", "v1", "templates", &id, "filesystem"])).await?;
    let broken = "the snapshot's files could not all be read: see the server's log";
    let tar = progress::reader(response, &bar, broken);
    blocking(move || Ok(Export::of(tar, &settings)?)).await
}
