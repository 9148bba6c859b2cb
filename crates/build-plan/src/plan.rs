//! The types that make up a plan.

use std::collections::BTreeMap;

use aenv_guest_protocol::build::Target;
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
        if let Launch::Start(start) = &self.launch {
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
    Files { base: Base, patterns: Vec<String> },
}

/// Runs `command` in a login shell, as E2B does. Many profiles overwrite `PATH`, so the one in `env` is prepended.
pub fn login_shell(command: &str, env: &BTreeMap<String, String>) -> Vec<String> {
    let restore = env.get("PATH").map(|path| format!("PATH='{}':$PATH; ", path.replace('\'', r"'\''")));
    ["/bin/bash".into(), "-l".into(), "-c".into(), restore.unwrap_or_default() + command].into()
}
