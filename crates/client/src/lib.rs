//! The commands that talk to a server.

mod agent;
mod base;
mod batch;
mod build;
mod cli;
mod compose;
mod connection;
mod credentials;
mod docker;
mod exec;
mod import;
mod keyed;
mod layers;
pub mod local;
mod login;
mod logs;
mod lookup;
mod node;
mod output;
mod progress;
mod project;
mod pull;
mod record;
mod retry;
mod sandbox;
mod shell;
mod snapshot;
mod store;
mod transfer;
mod tree;
mod volume;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;
use reqwest::Method;
use serde_json::json;

pub use self::cli::Command;
pub use self::credentials::Credentials;
pub use self::output::{is_broken_pipe, print_list};
use crate::cli::{Chosen, SnapshotCommand, TemplateCommand};
use crate::output::print;
use crate::sandbox::act;

pub async fn run(home: &Path, command: Command, as_table: bool) -> Result<ExitCode> {
    use Command::*;
    let server = || Credentials::find(home)?.connect();
    match command {
        Auth { url, api_key } => credentials::authenticate(&url, api_key).await?,
        Env => print(&Credentials::find(home)?.exports())?,
        WithDocker { command } => return docker::with_docker(&Credentials::find(home)?, &command).await,
        DockerSocket { path } => docker::serve_socket(&Credentials::find(home)?, &path).await?,
        Pull(request) => pull::command(&server()?, request).await?,
        Login(request) => login::log_in(&server()?, request, as_table).await?,
        Logout { registry } => login::log_out(&server()?, &registry).await?,
        Build(request) => print(&build::dockerfile(&server()?, request).await?)?,
        Template(TemplateCommand::Base { save: Some(file), .. }) => base::save(&file)?,
        Template(TemplateCommand::Base { from: Some(image), .. }) => {
            print(&base::make_of_image(&server()?, &image).await?)?
        }
        Template(TemplateCommand::Base { .. }) => print(&base::make(&server()?).await?)?,
        Template(TemplateCommand::CodeInterpreter(recipe)) => {
            print(&build::code_interpreter(&server()?, recipe).await?)?
        }
        Template(TemplateCommand::Watch { build }) => print(&build::watch(&server()?, &build).await?)?,
        Template(TemplateCommand::List) => snapshot::list_templates(&server()?, as_table).await?,
        Snapshot(SnapshotCommand::List) => snapshot::list(&server()?, as_table).await?,
        Snapshot(SnapshotCommand::Export { snapshot, reference, insecure }) => {
            snapshot::export(&server()?, &snapshot, &reference, insecure).await?
        }
        Volume(command) => volume::volume(&server()?, command, as_table).await?,
        Secret(command) => project::secret(&server()?, command, as_table).await?,
        Key(command) => project::key(&server()?, command, as_table).await?,
        Quota(command) => project::quota(&server()?, command, as_table).await?,
        Node(command) => node::command(&server()?, command, as_table).await?,
        Move { sandbox, node } => node::move_sandbox(&server()?, &sandbox, &node).await?,
        Store(command) => store::command(&server()?, command).await?,
        Template(TemplateCommand::Delete { template: name })
        | Snapshot(SnapshotCommand::Delete { snapshot: name }) => {
            let server = server()?;
            server.delete(&["templates", &lookup::template(&server, &name).await?]).await?;
        }
        Snapshot(SnapshotCommand::Create { sandbox, name, no_memory, ttl, wait }) => {
            snapshot::create(
                &server()?,
                &sandbox,
                json!({"name": name, "memory": !no_memory, "ttlSeconds": ttl}),
                wait,
            )
            .await?;
        }
        Start(request) => return shell::start(&server()?, request).await,
        Cn { sandbox, user, service, timeout } => {
            return shell::connect(
                &server()?,
                cli::Exec { sandbox, user, service, ..Default::default() },
                timeout,
            )
            .await;
        }
        Exec(request) if request.key.is_some() || request.limits != Default::default() => {
            return keyed::exec(&server()?, request).await;
        }
        Exec(request) => return exec::exec(&server()?, request).await,
        Cancel { sandbox, key } => keyed::cancel(&server()?, &sandbox, &key).await?,
        Record(chosen) => record::show(&server()?, chosen).await?,
        Mount { sandbox, source } => layers::mount(&server()?, &sandbox, &source).await?,
        Upload(request) => transfer::upload(&server()?, request).await?,
        Download(request) => transfer::download(&server()?, request).await?,
        Logs { sandbox, follow } => logs::logs(&server()?, &sandbox, follow, as_table).await?,
        Ls { all, metadata } => sandbox::list(&server()?, all, &metadata, as_table).await?,
        Timeout { sandbox, time } => {
            drop(act(&server()?, &sandbox, "timeout", json!({"timeout": time})).await?)
        }
        Idle { sandbox, time } => {
            let server = server()?;
            let path = ["aenv", "v1", "sandboxes", &lookup::sandbox(&server, &sandbox).await?, "idle"];
            match time {
                Some(time) => drop(
                    server
                        .send(server.request(Method::PUT, &path).json(&json!({"idleSeconds": time})))
                        .await?,
                ),
                None => output::print(&format!("{:#}", server.get(&path).await?))?,
            }
        }
        Pause { chosen: Chosen { sandbox: Some(sandbox), .. }, no_memory } => {
            drop(act(&server()?, &sandbox, "pause", json!({"memory": !no_memory})).await?)
        }
        Resume { chosen: Chosen { sandbox: Some(sandbox), .. }, no_memory, timeout } => {
            sandbox::resume(&server()?, &sandbox, timeout, !no_memory).await?
        }
        Fork { sandbox, count, timeout } => {
            sandbox::fork(&server()?, &sandbox, count, timeout.seconds()).await?
        }
        Delete { sandboxes, selector } if selector.is_empty() => {
            sandbox::delete(&server()?, &sandboxes).await?
        }
        Pause { chosen, no_memory } => {
            let request = json!({"action": "pause", "memory": !no_memory});
            batch::run(&server()?, &chosen.selector, request, as_table).await?;
        }
        Resume { chosen, no_memory, timeout } => {
            let request = json!({"action": "resume", "timeout": timeout, "memory": !no_memory});
            batch::run(&server()?, &chosen.selector, request, as_table).await?;
        }
        Delete { selector, .. } => {
            batch::run(&server()?, &selector, json!({"action": "delete"}), as_table).await?
        }
        Rollback { sandbox, snapshot } => snapshot::roll_back(&server()?, &sandbox, &snapshot).await?,
        Tree { of } => tree::show(&server()?, of, as_table).await?,
        Diff(request) => snapshot::diff(&server()?, request, as_table).await?,
    }
    Ok(ExitCode::SUCCESS)
}

pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(work);
    // A read of standard input cannot be cancelled, and must not delay the exit.
    runtime.shutdown_background();
    outcome
}
