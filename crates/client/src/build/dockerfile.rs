//! `aenv build`.

use std::collections::BTreeMap;

use aenv_api_types::{NewBuild, Resources};
use aenv_build_plan::Plan;
use aenv_dockerfile::{Options, Template, Translation, translate};
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use tokio::runtime::Handle;

use super::{follow, template, upload};
use crate::cli::Build;
use crate::{Connection, progress, pull};

pub(crate) async fn dockerfile(server: &Connection, request: Build) -> Result<String> {
    let Build { dockerfile, name, context, target, pull, startup, recipe } = request;
    let file = if dockerfile.is_dir() { dockerfile.join("Dockerfile") } else { dockerfile };
    let context = context.unwrap_or_else(|| file.with_file_name("."));
    let options = Options { args: arguments(&recipe.args), target };

    let Translation { mut plan, uploads, warnings } = tokio::task::block_in_place(|| {
        let spinner = progress::spinner("Reading the context");
        let find = |image: &str| Handle::current().block_on(stand_in(server, image, pull, &spinner));
        translate(&file, &context, &options, find)
    })?;
    warnings.iter().for_each(|warning| eprintln!("Warning: {warning}"));
    startup.apply(&mut plan);
    upload::send_missing(server, uploads).await?;
    let plan = Plan { force: recipe.no_cache, ..plan };
    follow::build(server, &NewBuild { name, plan, resources: recipe.size.into() }).await
}

/// As in Docker, a name that has no value here or in the environment keeps its default.
fn arguments(flags: &[String]) -> BTreeMap<String, String> {
    let pair = |flag: &String| match flag.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((flag.clone(), std::env::var(flag).ok()?)),
    };
    flags.iter().filter_map(pair).collect()
}

/// Templates are what local images are to Docker: one of that name is used, and a pulled image becomes one.
async fn stand_in(
    server: &Connection,
    image: &str,
    must_pull: bool,
    spinner: &ProgressBar,
) -> Result<Template> {
    // No registry has ours.
    let is_base = image == "base";
    if (must_pull && !is_base) || server.find_template(image).await?.is_none() {
        ensure!(!is_base, "there is no template base: make it with `aenv template base`");
        let pulling = pull::pull_with(server, image, Some(image.into()), Resources::default(), spinner);
        spinner.suspend(|| eprintln!("Pulling {image}"));
        pulling.await.with_context(|| format!("cannot pull {image}"))?;
    }
    template(server, image).await
}
