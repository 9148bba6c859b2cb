//! `aenv build`.

use std::collections::BTreeMap;
use std::io;

use aenv_api_types::{NewBuild, Resources};
use aenv_build_plan::Plan;
use aenv_dockerfile::{Options, Template, Translation, Upload, translate};
use aenv_guest_protocol::archive;
use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use reqwest::Method;
use tokio::runtime::Handle;

use super::follow;
use super::image::template;
use super::startup::apply_startup;
use crate::cli::Build;
use crate::connection::Connection;
use crate::{import, progress};

pub(crate) async fn dockerfile(server: &Connection, request: Build) -> Result<String> {
    let Build { dockerfile, name, context, target, pull, startup, recipe } = request;
    let file = if dockerfile.is_dir() { dockerfile.join("Dockerfile") } else { dockerfile };
    let context = context.unwrap_or_else(|| file.with_file_name("."));
    let options = Options { args: arguments(&recipe.args), target };

    let Translation { mut plan, uploads, warnings } = tokio::task::block_in_place(|| {
        let spinner = progress::spinner("Reading the context");
        let find = |image: &str| Handle::current().block_on(find_or_pull(server, image, pull, &spinner));
        translate(&file, &context, &options, find)
    })?;
    warnings.iter().for_each(|warning| eprintln!("Warning: {warning}"));
    apply_startup(startup, &mut plan);
    send_missing(server, uploads).await?;
    let plan = Plan { force: recipe.no_cache, ..plan };
    follow::build(server, &NewBuild { name, plan, resources: recipe.size.into() }).await
}

async fn send_missing(server: &Connection, uploads: Vec<Upload>) -> Result<()> {
    let bar = progress::bytes("Uploading", None);
    for upload in uploads {
        let path = ["aenv", "v1", "uploads", upload.key().as_str()];
        if server.find(&path).await?.is_none() {
            let request = server.request(Method::PUT, &path);
            // The body ends in an error unless packing succeeded, so the server never keeps a partial upload.
            let body = archive::piped(move |output| {
                upload.write(output).map_err(|error| io::Error::other(format!("{error:#}")))
            });
            server.upload(request, body, &bar).await?;
        }
    }
    Ok(())
}

/// As in Docker, a name that has no value here or in the environment keeps its default.
fn arguments(flags: &[String]) -> BTreeMap<String, String> {
    let pair = |flag: &String| match flag.split_once('=') {
        Some((name, value)) => Some((name.into(), value.into())),
        None => Some((flag.clone(), std::env::var(flag).ok()?)),
    };
    flags.iter().filter_map(pair).collect()
}

/// Templates play the part of Docker's local images: one with the image's name is used, or else it is pulled.
async fn find_or_pull(
    server: &Connection,
    image: &str,
    must_pull: bool,
    spinner: &ProgressBar,
) -> Result<Template> {
    // `base` is aenv's own template, which no registry has.
    let is_base = image == "base";
    if (must_pull && !is_base) || server.find_template(image).await?.is_none() {
        ensure!(!is_base, "there is no template base: make it with `aenv template base`");
        let pulling = import::pull_with(server, image, Some(image.into()), Resources::default(), spinner);
        spinner.suspend(|| eprintln!("Pulling {image}"));
        pulling.await.with_context(|| format!("cannot pull {image}"))?;
    }
    template(server, image).await
}
