//! The types that make up a plan.

use std::collections::BTreeMap;

use aenv_guest_protocol::build::{Filter, Target};
use aenv_guest_protocol::environment;
use aenv_types::{Defaults, Id, Image, Start};
use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Plan {
    /// The stages, which are all built, in order. The last is the result.
    pub stages: Vec<Stage>,
    /// The defaults for commands in the result's sandboxes.
    pub defaults: Defaults,
    #[serde(default)]
    pub launch: Launch,
    /// Whether to ignore the cache.
    #[serde(default)]
    pub force: bool,
    /// The secrets that its commands may use, by ID. A client sends each in Base64, and the server stores it encrypted.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secrets: BTreeMap<String, String>,
}

impl Plan {
    /// Fails if Linux could not start one of its commands, or those of the result's sandboxes.
    pub fn check_commands(&self) -> Result<()> {
        let check = |argv: &[String], env| environment::check_command(argv.iter().map(String::as_str), env);
        for step in self.stages.iter().flat_map(|stage| &stage.steps) {
            if let Action::Run(run) = &step.action {
                check(&run.argv, &run.env).with_context(|| step.place.clone())?;
            }
        }
        environment::check_defaults(&self.defaults.env)?;
        if let Launch::Start(start) | Launch::InheritOr(start) = &self.launch {
            check(&start.argv, &self.defaults.env).context("the start command")?;
        }
        Ok(())
    }
}

/// What is left running in the resulting template.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launch {
    /// The start command of the template that the result builds on, if that has one.
    #[default]
    Inherit,
    /// The same, or else this.
    InheritOr(Start),
    Nothing,
    Start(Start),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stage {
    pub base: Base,
    pub steps: Vec<Step>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Base {
    Scratch,
    /// A template, by ID or name.
    Template(String),
    /// The result of an earlier stage, by its index.
    Stage(usize),
    /// An image that the server has just imported.
    #[serde(skip)]
    Image(Box<Image>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Step {
    /// Where the step was written, such as `line 12`. Errors name this.
    pub place: String,
    /// The step's text in the log, such as `RUN make`.
    pub title: String,
    pub action: Action,
    /// Whether to run the step even if the cache has its result.
    #[serde(default)]
    pub force: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// Runs a command.
    Run(Run),
    /// Copies files into the root.
    Copy { source: Source, target: Target },
    /// Creates a directory and its parents. New ones belong to `owner`, or else to root.
    MakeDirectory { path: String, owner: Option<String> },
    /// Creates the account if it is missing. A new one, and `user` in any case, may use `sudo` without a password.
    AddUser { name: String },
    /// Creates the account `user`, with `sudo`, if it is missing.
    AddDefaultUser,
}

impl Action {
    /// All that it takes files from.
    pub fn sources(&self) -> Vec<&Source> {
        match self {
            Self::Copy { source, .. } => vec![source],
            Self::Run(run) => run.mounts.iter().filter_map(Mount::source).collect(),
            _ => Vec::new(),
        }
    }
}

/// A command. It has no standard input, and whatever it leaves running is killed when it exits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Run {
    /// The program is looked for in the `PATH` of `env`.
    pub argv: Vec<String>,
    /// The whole environment, except that `PATH` and `HOME` have defaults.
    pub env: BTreeMap<String, String>,
    /// `user` or `user:group`, by name or number. Root, unless given.
    pub user: Option<String>,
    /// The default is the user's home.
    pub working_dir: Option<String>,
    /// Whether an installed container engine is there to use, as it is in a sandbox.
    #[serde(default)]
    pub has_services: bool,
    /// Whether its changes to `/etc/hosts`, `/etc/hostname` and `/etc/resolv.conf` are dropped, as in a container.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_container: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_offline: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub mounts: Vec<Mount>,
    /// More variables, each with the ID of the secret that is its value.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub secret_env: BTreeMap<String, String>,
    /// If `argv` fails, the step starts again from the same files with these arguments.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Vec<String>>,
}

/// What a command sees at a path. None of it stays in the root.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub path: String,
    pub kind: MountKind,
    pub is_read_only: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum MountKind {
    /// A copy of one file or directory.
    Bind(Source),
    /// A directory that the later steps of the stage find again, by its ID.
    Cache {
        id: String,
        seed: Option<Source>,
        owner: (u32, u32),
        mode: u32,
    },
    Tmpfs {
        bytes: Option<u64>,
    },
    /// A file. As in Docker, only its ID is part of the step's key.
    Secret {
        id: String,
        owner: (u32, u32),
        mode: u32,
    },
}

impl Mount {
    pub fn source(&self) -> Option<&Source> {
        match &self.kind {
            MountKind::Bind(source) => Some(source),
            MountKind::Cache { seed, .. } => seed.as_ref(),
            MountKind::Tmpfs { .. } | MountKind::Secret { .. } => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Source {
    /// An uploaded tar, plain or gzipped, whose key identifies its content. Its paths are relative to the target.
    ///
    /// A tar of a directory's content starts with an entry for `.`, which is not itself copied. A tar of nothing but
    /// one other entry is a single file: see [`Target::path`].
    ///
    /// With `select`, the tar instead holds the part of a build context that matches that pattern.
    Upload { key: Id, select: Option<String> },
    /// What matches `patterns` in the root of `base`: each file, and the content of each directory.
    Files {
        base: Base,
        patterns: Vec<String>,
        #[serde(default, skip_serializing_if = "Filter::is_none")]
        filter: Filter,
    },
}

/// Runs `command` in a login shell, as E2B does. The agent keeps the profile from overwriting `PATH`.
pub fn login_shell(command: &str) -> Vec<String> {
    ["/bin/bash", "-l", "-c", command].map(Into::into).into()
}
