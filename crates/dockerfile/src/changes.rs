//! The instructions that `docker commit --change` applies to an image's configuration.

use std::path::PathBuf;

use aenv_types::Defaults;
use anyhow::{Result, bail, ensure};

use crate::context::Context;
use crate::planner::{self, Options};
use crate::remote::{Remote, Template};
use crate::syntax;

const ALLOWED: [&str; 11] = [
    "CMD",
    "ENTRYPOINT",
    "ENV",
    "EXPOSE",
    "HEALTHCHECK",
    "LABEL",
    "ONBUILD",
    "STOPSIGNAL",
    "USER",
    "VOLUME",
    "WORKDIR",
];

/// This reads no file, and reaches no server.
pub fn apply_changes(mut defaults: Defaults, changes: &[String]) -> Result<Defaults> {
    let file = syntax::parse(&format!("FROM image\n{}", changes.join("\n")))?;
    for keyword in file.instructions[1..].iter().map(|instruction| instruction.keyword) {
        ensure!(
            ALLOWED.contains(&keyword),
            "{keyword} is not a valid change command: use one of {}",
            ALLOWED.join(", ")
        );
    }
    // A build would run these.
    let on_build = std::mem::take(&mut defaults.on_build);
    let translation =
        planner::plan(&file, &Context::whole(PathBuf::new()), &Options::default(), &OneImage(defaults))?;
    let mut changed = translation.plan.defaults;
    changed.on_build.splice(..0, on_build);
    Ok(changed)
}

struct OneImage(Defaults);

impl Remote for OneImage {
    fn image(&self, name: &str) -> Result<Template> {
        Ok(Template { id: name.into(), defaults: self.0.clone() })
    }

    fn download(&self, url: &str) -> Result<PathBuf> {
        bail!("a change cannot fetch {url}")
    }

    fn check_out(&self, url: &str, _: &str, _: bool) -> Result<(PathBuf, String)> {
        bail!("a change cannot fetch {url}")
    }
}
