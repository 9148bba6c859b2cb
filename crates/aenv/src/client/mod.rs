//! The commands that talk to a server.

mod base;
mod connection;
mod credentials;
mod exec;
mod pull;
mod table;

use std::collections::BTreeMap;
use std::io::{IsTerminal, Write};
use std::process::ExitCode;

use aenv_api::native::Resources;
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use self::connection::Connection;
use self::credentials::Credentials;
pub(crate) use self::table::print_list;
use crate::cli::{ClientCommand, Exec, Size, SnapshotCommand, TemplateCommand};
use crate::home::Home;

pub(crate) async fn run(home: &Home, command: ClientCommand, as_table: bool) -> Result<ExitCode> {
    let server = || Connection::new(Credentials::find(home)?);
    match command {
        ClientCommand::Auth { url, api_key } => credentials::authenticate(&url, api_key).await?,
        ClientCommand::Env => print(&Credentials::find(home)?.exports())?,
        ClientCommand::Pull { reference, name, size } => {
            pull::pull(&server()?, &reference, name, size.into()).await?
        }
        ClientCommand::Template(TemplateCommand::Base { save: Some(file) }) => base::save(&file)?,
        ClientCommand::Template(TemplateCommand::Base { save: None }) => base::make(&server()?).await?,
        ClientCommand::Template(TemplateCommand::List) => {
            let columns = [
                ("ID", "templateID"),
                ("NAMES", "names"),
                ("KIND", "kind"),
                ("CPU", "cpuCount"),
                ("MIB", "memoryMB"),
                ("CREATED", "createdAt"),
            ];
            print_list(&server()?.get(&["aenv", "v1", "templates"]).await?, as_table, &columns)?;
        }
        ClientCommand::Template(TemplateCommand::Delete { template: id })
        | ClientCommand::Snapshot(SnapshotCommand::Delete { snapshot: id }) => {
            server()?.delete(&["templates", &id]).await?;
        }
        ClientCommand::Start { template, detach, env, timeout, size } => {
            let request = json!({
                "templateID": template, "timeout": timeout.seconds, "envVars": BTreeMap::from_iter(env),
                "cpuCount": size.cpu, "memoryMB": size.memory, "diskSizeMB": size.disk,
            });
            return start(&server()?, &request, detach).await;
        }
        ClientCommand::Exec(request) => return exec::exec(&server()?, request).await,
        ClientCommand::Ls => {
            let columns = [
                ("ID", "sandboxID"),
                ("STATE", "state"),
                ("TEMPLATE", "alias"),
                ("CPU", "cpuCount"),
                ("MIB", "memoryMB"),
                ("STARTED", "startedAt"),
            ];
            print_list(&server()?.get_all(&["v2", "sandboxes"]).await?, as_table, &columns)?;
        }
        ClientCommand::Pause { sandbox } => {
            drop(server()?.post(&["sandboxes", &sandbox, "pause"], &json!({})).await?)
        }
        ClientCommand::Resume { sandbox, no_memory, timeout } => {
            let request = json!({"timeout": timeout.seconds, "memory": !no_memory});
            server()?.post(&["v2", "sandboxes", &sandbox, "connect"], &request).await?;
        }
        ClientCommand::Fork { sandbox, count, timeout } => {
            fork(&server()?, &sandbox, count, timeout.seconds).await?
        }
        ClientCommand::Snapshot(SnapshotCommand::Create { sandbox, name }) => {
            let snapshot =
                server()?.post(&["sandboxes", &sandbox, "snapshots"], &json!({"name": name})).await?;
            print(text(&snapshot, "snapshotID")?)?;
        }
        ClientCommand::Delete { sandboxes } => delete(&server()?, &sandboxes).await?,
    }
    Ok(ExitCode::SUCCESS)
}

impl From<Size> for Resources {
    fn from(size: Size) -> Self {
        Self { vcpus: size.cpu, memory_mib: size.memory, disk_mib: size.disk }
    }
}

async fn start(server: &Connection, request: &Value, detach: bool) -> Result<ExitCode> {
    let created = server.post(&["v2", "sandboxes"], request).await?;
    let id = text(&created, "sandboxID")?;
    if detach {
        return print(id).map(|()| ExitCode::SUCCESS);
    }
    eprintln!("Sandbox {id} ends with this shell.");
    let (tty, command) = (std::io::stdin().is_terminal(), vec!["/bin/bash".into(), "-l".into()]);
    let shell =
        Exec { user: None, cwd: None, env: Vec::new(), interactive: true, tty, sandbox: id.into(), command };
    let outcome = exec::exec(server, shell).await;
    // Whoever paused it meanwhile wants it kept.
    if server.get(&["sandboxes", id]).await.is_ok_and(|sandbox| sandbox["state"] == "running") {
        server.delete(&["sandboxes", id]).await?;
    }
    outcome
}

async fn fork(server: &Connection, sandbox: &str, count: u32, timeout: u32) -> Result<()> {
    let children =
        server.post(&["sandboxes", sandbox, "fork"], &json!({"count": count, "timeout": timeout})).await?;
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
async fn delete(server: &Connection, sandboxes: &[String]) -> Result<()> {
    let mut failures = Vec::new();
    for sandbox in sandboxes {
        failures.extend(server.delete(&["sandboxes", sandbox]).await.err().map(|error| format!("{error:#}")));
    }
    ensure!(failures.is_empty(), failures.join("\n"));
    Ok(())
}

fn text<'a>(reply: &'a Value, key: &str) -> Result<&'a str> {
    reply[key].as_str().with_context(|| format!("the server's reply lacks {key}"))
}

/// Unlike `println!`, survives a closed pipe.
fn print(line: &str) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{line}")?)
}
