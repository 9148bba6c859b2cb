//! Logins for registries: the user's own from Docker, and those that the server keeps for the project.

use std::io::IsTerminal;
use std::path::PathBuf;

use aenv_image::{AwsKeys, Credentials, Login, docker_login, parse_registry};
use anyhow::{Context, Result, ensure};
use reqwest::Method;

use crate::cli;
use crate::connection::Connection;
use crate::local::variable;
use crate::output::print_list;

pub(super) async fn find(registry: &str) -> Result<Option<Credentials>> {
    let usual = || Some(std::env::home_dir()?.join(".docker"));
    match variable("DOCKER_CONFIG").map(PathBuf::from).or_else(usual) {
        Some(directory) => Ok(docker_login(&directory, registry).await?),
        None => Ok(None),
    }
}

pub(super) async fn log_in(server: &Connection, request: cli::Login, as_table: bool) -> Result<()> {
    let Some(registry) = request.registry else {
        return print_list(
            &server.get(&["aenv", "v1", "logins"]).await?,
            as_table,
            &[("REGISTRY", "registry")],
        );
    };
    let registry = parse_registry(&registry)?;
    let login = match (request.username, request.aws_region) {
        (Some(username), _) => Login::Password(Credentials { username, password: read_password()? }),
        (_, Some(aws_region)) => {
            let needed = |name| variable(name).with_context(|| format!("set {name}"));
            ensure!(
                variable("AWS_SESSION_TOKEN").is_none(),
                "temporary keys would expire: give an IAM user's keys"
            );
            Login::Aws(AwsKeys {
                aws_access_key_id: needed("AWS_ACCESS_KEY_ID")?,
                aws_secret_access_key: needed("AWS_SECRET_ACCESS_KEY")?,
                aws_region,
            })
        }
        _ => Login::Password(find(&registry).await?.with_context(|| {
            format!("Docker has no login for {registry}: give --username, and the password on standard input")
        })?),
    };
    server
        .send(server.request(Method::PUT, &["aenv", "v1", "logins", &registry]).json(&login))
        .await
        .map(drop)
}

pub(super) async fn log_out(server: &Connection, registry: &str) -> Result<()> {
    server.delete(&["aenv", "v1", "logins", &parse_registry(registry)?]).await
}

fn read_password() -> Result<String> {
    ensure!(!std::io::stdin().is_terminal(), "pipe the password in, so that the terminal does not show it");
    let input = std::io::read_to_string(std::io::stdin()).context("the password must be text in UTF-8")?;
    Ok(input.trim_start_matches('\u{FEFF}').trim_end_matches(['\r', '\n']).into())
}
