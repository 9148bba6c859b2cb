//! `aenv pull`. The server fetches from registries; local images are read here and uploaded.

use std::path::Path;

use aenv_api_types::{LayerStatus, NewImage, Pull, Resources};
use aenv_image::{LocalImage, Recipe};
use anyhow::{Context, Result, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest::{Body, Method};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::{Connection, build, login, print, progress, text};
use crate::cli::{self, Startup};
use crate::local::read_text;

const PARALLEL_UPLOADS: usize = 4;
const PARALLEL_PULLS: usize = 8;

pub(super) async fn command(server: &Connection, request: cli::Pull) -> Result<()> {
    let cli::Pull { reference, from_file, name, startup, size } = request;
    let (reference, resources) = (reference.unwrap_or_default(), size.into());
    match from_file {
        Some(list) => pull_list(server, &list, resources).await,
        None if startup == Startup::default() => print(&pull(server, &reference, name, resources).await?),
        None => {
            let name = match name {
                Some(name) => name,
                None => LocalImage::open(&reference).await?.map_or(reference.clone(), |image| image.name),
            };
            let start = |plan: &mut _| startup.apply(plan);
            print(&build::on_image(server, &reference, name, resources, start).await?)
        }
    }
}

/// Returns the template's name.
pub(super) async fn pull(
    server: &Connection,
    reference: &str,
    name: Option<String>,
    resources: Resources,
) -> Result<String> {
    pull_with(server, reference, name, resources, &progress::spinner("Pulling")).await
}

pub(super) async fn pull_with(
    server: &Connection,
    reference: &str,
    name: Option<String>,
    resources: Resources,
    bar: &ProgressBar,
) -> Result<String> {
    let template = match LocalImage::open(reference).await? {
        Some(image) => {
            upload_missing(server, &image, bar).await?;
            let Recipe { layers, config, .. } = image.recipe.clone();
            let request = NewImage { name: name.unwrap_or(image.name.clone()), layers, config, resources };
            server.post(&["aenv", "v1", "images"], &request).await?
        }
        None => {
            let credentials = login::find(&reference.parse()?)?;
            let request = Pull { reference: reference.into(), name, credentials, resources };
            server.post(&["aenv", "v1", "pulls"], &request).await?
        }
    };
    name_of(&template)
}

async fn upload_missing(server: &Connection, image: &LocalImage, bar: &ProgressBar) -> Result<()> {
    progress::switch_to_bytes(bar);
    let mut uploads = Vec::new();
    for (digest, layer) in image.recipe.layers.iter().zip(&image.layers) {
        let path = ["aenv", "v1", "layers", &digest.to_string()];
        if !serde_json::from_value::<LayerStatus>(server.get(&path).await?)?.present {
            let range = layer.open()?;
            let size = range.limit();
            bar.inc_length(size);
            let content = ReaderStream::with_capacity(
                tokio::fs::File::from_std(range.into_inner()).take(size),
                256 << 10,
            );
            uploads.push(
                server.request(Method::PUT, &path).body(Body::wrap_stream(progress::counted(content, bar))),
            );
        }
    }
    let send = async |upload| server.send(upload).await.map(drop);
    stream::iter(uploads).map(Ok).try_for_each_concurrent(PARALLEL_UPLOADS, send).await
}

/// Goes on after a failure. Run again, it pulls only what is still missing.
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
    let (total, bar) = (wanted.len(), progress::count("Pulling", wanted.len()));
    let pulls = stream::iter(wanted).map(async |(number, reference, name)| {
        let pulled = async {
            match server.find_template(name.unwrap_or(reference)).await? {
                Some(template) => name_of(&template),
                None => {
                    pull_with(server, reference, name.map(Into::into), resources, &ProgressBar::hidden())
                        .await
                }
            }
        };
        pulled.await.with_context(|| format!("line {number}, {reference}"))
    });
    let (mut outcomes, mut failures) = (pulls.buffer_unordered(PARALLEL_PULLS), 0);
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

fn name_of(template: &Value) -> Result<String> {
    template["names"][0].as_str().map_or_else(|| text(template, "templateID"), Ok).map(Into::into)
}
