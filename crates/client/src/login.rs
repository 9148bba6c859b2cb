//! Finds a registry's login in Docker's `config.json`, or through the credential helpers that it names.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use aenv_image::{Credentials, Reference};
use anyhow::{Context, Result};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::Value;

use crate::local::{read_text, variable};

/// The key under which Docker stores the login for Docker Hub.
const DOCKER_HUB: &str = "https://index.docker.io/v1/";

pub(super) fn find(reference: &Reference) -> Result<Option<Credentials>> {
    let directory =
        variable("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")));
    let Some(file) = directory.map(|directory| directory.join("config.json")).filter(|file| file.exists())
    else {
        return Ok(None);
    };
    let text = read_text(&file)?;
    let config: Value = match text.trim() {
        "" => Value::Null,
        text => serde_json::from_str(text).with_context(|| format!("mend {}", file.display()))?,
    };

    let server = if reference.registry == "docker.io" { DOCKER_HUB } else { &reference.registry };
    let entry = |table: &str| {
        let is_ours = |url: &str| {
            [host(server), &reference.registry].iter().any(|ours| host(url).eq_ignore_ascii_case(ours))
        };
        config[table].as_object()?.iter().find(|(url, _)| is_ours(url)).map(|(_, entry)| entry)
    };
    let helper =
        entry("credHelpers").unwrap_or(&config["credsStore"]).as_str().filter(|name| !name.is_empty());
    Ok(helper.and_then(|name| ask_helper(name, server)).or_else(|| stored(entry("auths")?)))
}

fn host(url: &str) -> &str {
    url.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(url)
}

fn stored(entry: &Value) -> Option<Credentials> {
    if let Some(token) = entry["identitytoken"].as_str().filter(|token| !token.is_empty()) {
        return Some(Credentials::identity_token(token.into()));
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?;
    pair.split_once(':')
        .map(|(username, password)| Credentials { username: username.into(), password: password.into() })
}

/// A failure is not an error: a helper fails when it has no login, and a public image needs none.
fn ask_helper(name: &str, server: &str) -> Option<Credentials> {
    let program = format!("docker-credential-{name}");
    let helper = Command::new(&program).arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut helper = helper
        .inspect_err(|error| eprintln!("Going on without a login: cannot run {program}: {error}"))
        .ok()?;
    let _ = helper.stdin.take()?.write_all(server.as_bytes());
    let reply: Value = serde_json::from_slice(&helper.wait_with_output().ok()?.stdout).ok()?;
    Some(Credentials {
        username: reply["Username"].as_str()?.into(),
        password: reply["Secret"].as_str()?.into(),
    })
}
