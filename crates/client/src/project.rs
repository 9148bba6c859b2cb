//! `aenv key`, `aenv secret` and `aenv quota`.

use aenv_api_types::Amounts;
use anyhow::{Context, Result};
use reqwest::Method;
use serde_json::{Value, json};

use crate::cli::{KeyCommand, QuotaCommand, SecretCommand};
use crate::connection::{Connection, text};
use crate::output::{print, print_list};

pub(super) async fn key(server: &Connection, command: KeyCommand, as_table: bool) -> Result<()> {
    match command {
        KeyCommand::Create { name, project } => {
            let made =
                server.post(&["aenv", "v1", "keys"], &json!({"name": name, "project": project})).await?;
            print(text(&made, "key")?)
        }
        KeyCommand::List => {
            let columns = [("NAME", "name"), ("PROJECT", "project"), ("CREATED", "createdAt")];
            print_list(&server.get(&["aenv", "v1", "keys"]).await?, as_table, &columns)
        }
        KeyCommand::Revoke { name } => server.delete(&["aenv", "v1", "keys", &name]).await,
    }
}

pub(super) async fn secret(server: &Connection, command: SecretCommand, as_table: bool) -> Result<()> {
    match command {
        SecretCommand::Set { name } => {
            let input =
                std::io::read_to_string(std::io::stdin()).context("the value must be text in UTF-8")?;
            let value = input.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']);
            match server.find(&["secrets", &name]).await? {
                Some(_) => server.post(&["secrets", &name], &json!({"value": value})).await?,
                None => server.post(&["secrets"], &json!({"name": name, "value": value})).await?,
            };
            let request =
                server.request(Method::GET, &["secrets", &name]).query(&[("includePlaceholder", true)]);
            print(text(&server.send(request).await?.json().await?, "placeholder")?)
        }
        SecretCommand::List => {
            let columns = [("NAME", "name"), ("VERSION", "currentVersion"), ("UPDATED", "updatedAt")];
            print_list(&server.get_all(&["secrets"], &[]).await?, as_table, &columns)
        }
        SecretCommand::Delete { name } => server.delete(&["secrets", &name]).await,
    }
}

pub(super) async fn quota(server: &Connection, command: QuotaCommand, as_table: bool) -> Result<()> {
    use QuotaCommand::{Set, Show};
    let report: Value = match command {
        Show { project: None } => server.get(&["aenv", "v1", "quota"]).await?,
        Show { project: Some(project) } => server.get(&["aenv", "v1", "projects", &project, "quota"]).await?,
        Set { project, running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib } => {
            let quota = Amounts { running, vcpus, memory_mib, sandboxes, templates, builds, storage_mib };
            let request = server.request(Method::PUT, &["aenv", "v1", "projects", &project, "quota"]);
            server.send(request.json(&quota)).await?.json().await?
        }
    };
    if !as_table {
        return print(&serde_json::to_string_pretty(&report)?);
    }
    let flags = [
        ("running", "running"),
        ("cpu", "cpuCount"),
        ("memory", "memoryMB"),
        ("sandboxes", "sandboxes"),
        ("builds", "builds"),
        ("storage", "storageMB"),
        ("templates", "templates"),
    ];
    let rows = flags
        .map(|(flag, key)| json!({"what": flag, "used": report["used"][key], "quota": report["quota"][key]}));
    print_list(&json!(rows), true, &[("WHAT", "what"), ("USED", "used"), ("QUOTA", "quota")])
}
