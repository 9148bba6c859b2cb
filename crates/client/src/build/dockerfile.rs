//! `aenv build`.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::path::Path;

use aenv_api_types::{NewBuild, Resources};
use aenv_build_plan::{Launch, Plan};
use aenv_dockerfile::{Options, Translation, Upload, translate};
use aenv_guest_protocol::archive;
use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use reqwest::Method;

use super::follow::Log;
use super::remote::Fetcher;
use super::startup::apply_startup;
use super::{follow, secrets};
use crate::cli::Build;
use crate::connection::Connection;
use crate::progress;

pub(crate) async fn dockerfile(server: &Connection, request: Build) -> Result<String> {
    let Build { dockerfile, name, context, target, pull, startup, recipe } = request;
    let file = if dockerfile.is_dir() { dockerfile.join("Dockerfile") } else { dockerfile };
    let context = context.unwrap_or_else(|| file.with_file_name("."));
    let mut values =
        recipe.secrets.iter().map(|flag| secrets::read(flag)).collect::<Result<BTreeMap<_, _>>>()?;
    let options =
        Options { args: arguments(&recipe.args), target, secrets: values.keys().cloned().collect() };

    let source = Source { file: &file, context: &context, options: &options, must_pull: pull };
    let (mut plan, secrets) = plan_of(server, source, &follow::to_standard_error).await?;
    values.retain(|id, _| secrets.contains(id));
    plan.secrets = values.into_iter().map(|(id, value)| (id, BASE64_STANDARD.encode(value))).collect();
    apply_startup(startup, &mut plan);
    let plan = Plan { force: recipe.no_cache, ..plan };
    follow::build(server, &NewBuild { name, plan, resources: recipe.size.into() }).await
}

pub(crate) struct Source<'a> {
    pub(crate) file: &'a Path,
    pub(crate) context: &'a Path,
    pub(crate) options: &'a Options,
    pub(crate) must_pull: bool,
}

/// Describes the build of an image that Docker's way of starting is meant for, so nothing is started at its end.
pub(crate) async fn for_container(
    server: &Connection,
    name: String,
    source: Source<'_>,
    labels: BTreeMap<String, String>,
    is_uncached: bool,
    log: Log<'_>,
) -> Result<NewBuild> {
    let (mut plan, _) = plan_of(server, source, log).await?;
    plan.defaults.container.labels.extend(labels);
    // Steps get what a container gets, because a Dockerfile that was written for Docker may count on it.
    let info = server.get(&["docker", "info"]).await?;
    let size = |name, shift: u32| u32::try_from(info[name].as_u64()? >> shift).ok();
    Ok(NewBuild {
        name,
        plan: Plan { force: is_uncached, launch: Launch::Nothing, ..plan },
        resources: Resources { vcpus: size("NCPU", 0), memory_mib: size("MemTotal", 20), disk_mib: None },
    })
}

/// Translates a Dockerfile, and gives the server the images and files that it lacks. Also returns the secrets' IDs.
async fn plan_of(server: &Connection, source: Source<'_>, log: Log<'_>) -> Result<(Plan, BTreeSet<String>)> {
    let Source { file, context, options, must_pull } = source;
    let scratch = tempfile::tempdir()?;
    let Translation { plan, uploads, secrets, warnings } = tokio::task::block_in_place(|| {
        let spinner = progress::spinner("Reading the context");
        translate(
            file,
            context,
            options,
            &Fetcher { server, must_pull, spinner, log, scratch: scratch.path() },
        )
    })?;
    warnings.iter().for_each(|warning| log(&format!("Warning: {warning}")));
    send_missing(server, uploads).await.map(|()| (plan, secrets))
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
