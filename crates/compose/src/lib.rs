//! Turns a Compose file into the services of one sandbox. Each becomes the request that Compose would send to Docker.
//!
//! Every key is carried out, made needless by the VM, or refused with its line.

mod dotenv;
mod image;
mod mounts;
mod networks;
mod node;
mod resources;
mod service;
#[cfg(test)]
mod tests;
mod variables;
mod yaml;

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use aenv_guest_protocol::service::{Dependency, MAIN_NAMES};
use serde_json::Value;

pub use self::image::{Build, Pull};
pub use self::mounts::Bind;
use self::node::Node;
use self::variables::Variables;

/// The limit on a Compose file, and on each file of variables.
pub const MAX_FILE: usize = 1 << 20;

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{}line {line}: {message}", .file.as_ref().map(|file| format!("{file}, ")).unwrap_or_default())]
pub struct Error {
    /// Set if it is about a file of variables.
    file: Option<String>,
    line: usize,
    message: String,
}

type Result<T> = std::result::Result<T, Error>;

impl Error {
    fn at(line: usize, message: impl ToString) -> Self {
        Self { file: None, line, message: message.to_string() }
    }
}

/// The user's machine.
pub trait Host {
    fn variable(&self, name: &str) -> Option<String>;
    /// A relative path starts at the Compose file's directory.
    fn read(&self, path: &str) -> io::Result<String>;
}

#[derive(Debug, Default, PartialEq)]
pub struct Project {
    pub services: BTreeMap<String, Service>,
    pub main: String,
    pub internal_networks: BTreeSet<String>,
    /// The variables that the file uses, and that have no value. They count as empty, as in Compose.
    pub unset_variables: BTreeSet<String>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Service {
    pub image: Option<String>,
    pub build: Option<Build>,
    pub pull: Pull,
    /// The body of Docker's `POST /containers/create`, without its image and its bind mounts.
    pub container: Value,
    pub binds: Vec<Bind>,
    pub depends_on: Vec<Dependency>,
}

/// What a service may refer to.
struct Scope<'a> {
    variables: &'a Variables<'a>,
    services: BTreeSet<&'a str>,
    networks: BTreeMap<&'a str, networks::Network>,
    /// Each volume's name, by its key.
    volumes: BTreeMap<&'a str, String>,
    /// The path of each secret and each config, by its key.
    secrets: BTreeMap<&'a str, String>,
    configs: BTreeMap<&'a str, String>,
}

pub fn parse(text: &str, host: &dyn Host) -> Result<Project> {
    let variables = Variables::of(host)?;
    let file = yaml::parse(&normalised(text)?, &variables)?;
    let mut top = file.fields()?;
    top.ignore(&["version", "name"]);
    let profiles = variables.get("COMPOSE_PROFILES").unwrap_or_default();
    let mut wanted = Vec::new();
    for (name, service) in top.take("services").map_or(Ok(&[][..]), Node::entries)? {
        if is_wanted(service, &profiles)? {
            wanted.push((name.text()?, service));
        }
    }
    let scope = Scope {
        variables: &variables,
        services: wanted.iter().map(|(name, _)| *name).collect(),
        networks: top.declared("networks", networks::declaration)?,
        volumes: top.declared("volumes", mounts::volume_declaration)?,
        secrets: top.declared("secrets", mounts::file_declaration)?,
        configs: top.declared("configs", mounts::file_declaration)?,
    };
    top.finish()?;

    let is_marked = |service: &Node| service.get("x-default").is_some_and(|mark| mark.flag() == Ok(true));
    let marked = wanted.iter().find(|(_, service)| is_marked(service));
    let main =
        marked.or_else(|| wanted.iter().find(|(name, _)| MAIN_NAMES.contains(name))).or(wanted.first());
    let services = wanted.iter().map(|(name, node)| Ok((name.to_string(), service::read(node, &scope)?)));
    let internal = scope.networks.values().filter(|network| network.is_internal);
    Ok(Project {
        main: main.ok_or_else(|| file.error("there is no service: list them under `services`"))?.0.into(),
        services: services.collect::<Result<_>>()?,
        internal_networks: internal.map(|network| network.name.clone()).collect(),
        unset_variables: variables.unset(),
    })
}

fn is_wanted(service: &Node, profiles: &str) -> Result<bool> {
    let own = service.get("profiles").map_or(Ok(Vec::new()), Node::strings)?;
    Ok(own.is_empty()
        || profiles.split(',').map(str::trim).any(|it| it == "*" || own.iter().any(|own| own == it)))
}

/// Takes out the byte-order mark, and makes all line ends alike.
fn normalised(text: &str) -> Result<String> {
    match text.len() > MAX_FILE {
        true => Err(Error::at(1, "the file is over the limit of 1 MiB: shorten it")),
        false => Ok(text.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n")),
    }
}
