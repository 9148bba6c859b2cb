//! Finds a registry's login in Docker's `config.json`, or through the credential helpers that it names.

use std::io::ErrorKind;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::reference::{DOCKER_HUB, host_of};
use crate::{Credentials, Error, Result};

/// The key under which Docker stores the login for Docker Hub.
const DOCKER_HUB_KEY: &str = "https://index.docker.io/v1/";
/// A helper may ask a person to unlock a keychain.
const HELPER_TIMEOUT: Duration = Duration::from_secs(60);

/// `directory` is Docker's, such as `~/.docker`. This reads the file, and asks its helper, each time.
pub async fn docker_login(directory: &Path, registry: &str) -> Result<Option<Credentials>> {
    let file = directory.join("config.json");
    let unfit = |cause: &dyn std::fmt::Display| Error::Invalid(format!("mend {}: {cause}", file.display()));
    let text = match std::fs::read_to_string(&file) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.map_err(|error| unfit(&error))?,
    };
    let config: Value = match text.trim_start_matches('\u{FEFF}').trim() {
        "" => Value::Null,
        text => serde_json::from_str(text).map_err(|error| unfit(&error))?,
    };

    let server = if registry == DOCKER_HUB { DOCKER_HUB_KEY } else { registry };
    let entry = |table: &str| {
        let is_ours =
            |url| [host_of(server), registry].iter().any(|ours| host_of(url).eq_ignore_ascii_case(ours));
        config[table].as_object()?.iter().find(|(url, _)| is_ours(url)).map(|(_, entry)| entry)
    };
    let helper = entry("credHelpers").unwrap_or(&config["credsStore"]).as_str();
    if let Some(helper) = helper.filter(|name| !name.is_empty())
        && let Some(credentials) = ask_helper(helper, server).await
    {
        return Ok(Some(credentials));
    }
    Ok(entry("auths").and_then(stored))
}

fn stored(entry: &Value) -> Option<Credentials> {
    let field = |name: &str| entry[name].as_str().filter(|text| !text.is_empty());
    if let Some(token) = field("identitytoken") {
        return Some(Credentials::identity_token(token.into()));
    }
    // Kubernetes' secrets may have these two fields alone.
    let apart =
        || Some(Credentials { username: field("username")?.into(), password: field("password")?.into() });
    field("auth").and_then(decode).or_else(apart)
}

/// Reads `USER:PASSWORD` in base64.
pub(super) fn decode(text: &str) -> Option<Credentials> {
    let pair = String::from_utf8(BASE64_STANDARD.decode(text).ok()?).ok()?;
    let (username, password) = pair.split_once(':')?;
    Some(Credentials { username: username.into(), password: password.into() })
}

/// A failure is not an error: a helper fails when it has no login, and a public image needs none.
async fn ask_helper(name: &str, server: &str) -> Option<Credentials> {
    let program = format!("docker-credential-{name}");
    let mut command = Command::new(&program);
    command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true);
    let warn = |error: &_| eprintln!("Going on without a login: cannot run {program}: {error}");
    let mut helper = command.spawn().inspect_err(warn).ok()?;
    let _ = helper.stdin.take()?.write_all(server.as_bytes()).await;
    let output = tokio::time::timeout(HELPER_TIMEOUT, helper.wait_with_output()).await.ok()?.ok()?;
    let reply: Value = serde_json::from_slice(&output.stdout).ok()?;
    Some(Credentials {
        username: reply["Username"].as_str()?.into(),
        password: reply["Secret"].as_str()?.into(),
    })
}
