//! A Dockerfile and its context as a [`Plan`], with Docker's meaning. Nothing here runs a command or reaches a server.
//!
//! `syntax` reads instructions, `planner` picks the stages that are needed, and `stage` gives each instruction its
//! effect. Every refusal of an instruction starts with its line.

mod context;
mod copy;
mod planner;
mod run;
mod stage;
mod syntax;
mod words;

use std::collections::BTreeMap;
use std::path::Path;

use aenv_build_plan::Plan;
use aenv_types::Defaults;
use anyhow::{Context as _, Result, ensure};

use self::context::Context;
pub use self::context::Upload;

#[derive(Default)]
pub struct Options {
    /// Values for `ARG`.
    pub args: BTreeMap<String, String>,
    /// The stage that is the result. The last, unless given.
    pub target: Option<String>,
}

/// What stands for an image that `FROM` or `COPY --from` names.
#[derive(Clone)]
pub struct Template {
    pub id: String,
    pub defaults: Defaults,
}

pub struct Translation {
    /// It starts the `ENTRYPOINT` and `CMD` if the Dockerfile itself sets either.
    pub plan: Plan,
    /// What the server must have before it gets the plan.
    pub uploads: Vec<Upload>,
    pub warnings: Vec<String>,
}

/// `find` is asked once for each image that the target needs. This reads every file that is copied, for its key.
pub fn translate(
    dockerfile: &Path,
    context: &Path,
    options: &Options,
    mut find: impl FnMut(&str) -> Result<Template>,
) -> Result<Translation> {
    let (text, context) = (read_text(dockerfile)?, Context::open(context, dockerfile)?);
    syntax::parse(&text)
        .and_then(|file| planner::plan(&file, &context, options, &mut find))
        .with_context(|| dockerfile.display().to_string())
}

/// With Unix's line ends and no byte-order mark. Comments may be in any encoding, so bad bytes are only marked.
fn read_text(path: &Path) -> Result<String> {
    let bytes = std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    ensure!(!bytes.contains(&0), "{} is not UTF-8 text: save it as that", path.display());
    Ok(String::from_utf8_lossy(&bytes)
        .trim_start_matches('\u{FEFF}')
        .replace("\r\n", "\n")
        .replace('\r', "\n"))
}

/// The names that lead from the root to `path`, whose `..` cannot leave it.
fn components(path: &str) -> Vec<&str> {
    let mut names = Vec::new();
    for name in path.split('/') {
        match name {
            "" | "." => {}
            ".." => drop(names.pop()),
            _ => names.push(name),
        }
    }
    names
}
