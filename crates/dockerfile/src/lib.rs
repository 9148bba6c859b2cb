//! A Dockerfile and its context as a [`Plan`], with Docker's meaning. Only a [`Remote`] reaches any server.
//!
//! `syntax` reads instructions, and `planner` picks the stages that are needed. `stage`, `run` and `copy` give each
//! instruction its effect. Every error about an instruction starts with its line number.

mod changes;
mod container;
mod context;
mod copy;
mod mount;
mod planner;
mod remote;
mod run;
mod session;
mod stage;
mod syntax;
mod text;
mod words;

use std::path::Path;

use anyhow::{Context as _, Result};

pub use self::changes::apply_changes;
use self::context::Context;
pub use self::context::Upload;
pub use self::planner::{Options, Translation};
pub use self::remote::{Remote, Template};
use self::text::read_text;

/// `remote` is asked only for what the target needs. This reads every file that is copied, for its key.
pub fn translate(
    dockerfile: &Path,
    context: &Path,
    options: &Options,
    remote: &dyn Remote,
) -> Result<Translation> {
    let text = read_text(dockerfile)?;
    let context = Context::open(context, dockerfile)?;
    syntax::parse(&text)
        .and_then(|file| planner::plan(&file, &context, options, remote))
        .with_context(|| dockerfile.display().to_string())
}
