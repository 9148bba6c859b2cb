//! `aenv pull`.

use std::path::Path;

use aenv_api_types::Resources;
use aenv_image::LocalImage;
use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;

use crate::cli::{self, Startup};
use crate::connection::Connection;
use crate::import::{name_of, pull, pull_with};
use crate::local::read_text;
use crate::output::print;
use crate::{build, progress};

const PARALLEL_PULLS: usize = 8;

pub(super) async fn command(server: &Connection, request: cli::Pull) -> Result<()> {
    let cli::Pull { reference, from_file, name, startup, size } = request;
    let reference = reference.unwrap_or_default();
    let resources = size.into();
    match from_file {
        Some(list) => pull_list(server, &list, resources).await,
        None if startup == Startup::default() => print(&pull(server, &reference, name, resources).await?),
        None => {
            let name = match name {
                Some(name) => name,
                None => LocalImage::open(&reference).await?.map_or(reference.clone(), |image| image.name),
            };
            let start = |plan: &mut _| build::apply_startup(startup, plan);
            print(&build::on_image(server, &reference, name, resources, start).await?)
        }
    }
}

/// Pulls every image in a list, and continues after a failure. A second run pulls only what is still missing.
async fn pull_list(server: &Connection, list: &Path, resources: Resources) -> Result<()> {
    let text = read_text(list)?;
    let mut wanted = Vec::new();
    for (number, line) in (1..).zip(text.lines()) {
        match line.split_whitespace().take_while(|word| !word.starts_with('#')).collect::<Vec<_>>()[..] {
            [] => {}
            [reference] => wanted.push((number, reference, None)),
            [reference, name] => wanted.push((number, reference, Some(name))),
            _ => bail!("{}, line {number}: write a reference, and perhaps a name after it", list.display()),
        }
    }
    let total = wanted.len();
    let bar = progress::count("Pulling", wanted.len());
    let pulls = stream::iter(wanted).map(async |(number, reference, name)| {
        let pulled = async {
            if let Some(template) = server.find_template(name.unwrap_or(reference)).await? {
                return name_of(&template);
            }
            pull_with(server, reference, name.map(Into::into), resources, &ProgressBar::hidden()).await
        };
        pulled.await.with_context(|| format!("line {number}, {reference}"))
    });
    let mut outcomes = pulls.buffer_unordered(PARALLEL_PULLS);
    let mut failures = 0;
    while let Some(outcome) = outcomes.next().await {
        bar.inc(1);
        match outcome {
            Ok(name) => bar.suspend(|| print(&name))?,
            Err(error) => {
                bar.suspend(|| eprintln!("aenv: {error:#}"));
                failures += 1;
            }
        }
    }
    ensure!(failures == 0, "{failures} of {total} images failed: run this again to try only those");
    Ok(())
}
