//! Makes a template of an image. The server fetches from registries, and local images are read here and uploaded.

use aenv_api_types::{LayerStatus, NewImage, Pull, Resources};
use aenv_image::{LocalImage, Recipe};
use anyhow::Result;
use futures_util::{StreamExt, TryFutureExt, TryStreamExt, stream};
use indicatif::ProgressBar;
use reqwest::{Body, Method};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use crate::connection::{Connection, text};
use crate::{login, progress};

const PARALLEL_UPLOADS: usize = 4;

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
        Some(image) => upload(server, &image, name.unwrap_or(image.name.clone()), resources, bar).await?,
        None => {
            let credentials = login::find(&reference.parse::<aenv_image::Reference>()?.registry).await?;
            let request = Pull { reference: reference.into(), name, credentials, resources };
            server.post(&["aenv", "v1", "pulls"], &request).await?
        }
    };
    name_of(&template)
}

pub(super) async fn upload(
    server: &Connection,
    image: &LocalImage,
    name: String,
    resources: Resources,
    bar: &ProgressBar,
) -> Result<Value> {
    upload_missing(server, image, bar).await?;
    let Recipe { layers, config, .. } = image.recipe.clone();
    server.post(&["aenv", "v1", "images"], &NewImage { name, layers, config, resources }).await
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
            let file = tokio::fs::File::from_std(range.into_inner()).take(size);
            let content = progress::counted(ReaderStream::with_capacity(file, 256 << 10).boxed(), bar);
            uploads.push(server.request(Method::PUT, &path).body(Body::wrap_stream(content)));
        }
    }
    let send = |upload| server.send(upload).map_ok(drop);
    stream::iter(uploads).map(Ok).try_for_each_concurrent(PARALLEL_UPLOADS, send).await
}

pub(super) fn name_of(template: &Value) -> Result<String> {
    template["names"][0].as_str().map_or_else(|| text(template, "templateID"), Ok).map(Into::into)
}
