//! `aenv pull`. The server fetches from registries; local images are read here and uploaded.

use std::path::PathBuf;

use aenv_api::native::{LayerStatus, NewImage, Pull, Resources};
use aenv_image::{Credentials, LocalImage, Recipe, Reference};
use anyhow::Result;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Body, Method};
use serde_json::Value;
use tokio::io::AsyncReadExt;
use tokio_util::io::ReaderStream;

use super::{Connection, progress, text};
use crate::home::{read_text, variable};

const PARALLEL_UPLOADS: usize = 4;

/// Returns the template's name.
pub(super) async fn pull(
    server: &Connection,
    reference: &str,
    name: Option<String>,
    resources: Resources,
) -> Result<String> {
    let template = match LocalImage::open(reference).await? {
        Some(image) => {
            upload_missing(server, &image).await?;
            let Recipe { layers, config } = image.recipe.clone();
            let request = NewImage { name: name.unwrap_or(image.name.clone()), layers, config, resources };
            server.post(&["aenv", "v1", "images"], &request).await?
        }
        None => {
            let credentials = docker_login(&reference.parse()?);
            let request = Pull { reference: reference.into(), name, credentials, resources };
            progress::during("Pulling", server.post(&["aenv", "v1", "pulls"], &request)).await?
        }
    };
    template["names"][0].as_str().map_or_else(|| text(&template, "templateID"), Ok).map(Into::into)
}

async fn upload_missing(server: &Connection, image: &LocalImage) -> Result<()> {
    let bar = progress::bytes("Uploading layers", Some(0));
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
                server.request(Method::PUT, &path).body(Body::wrap_stream(progress::counted(content, &bar))),
            );
        }
    }
    let send = async |upload| server.send(upload).await.map(drop);
    stream::iter(uploads).map(Ok).try_for_each_concurrent(PARALLEL_UPLOADS, send).await
}

/// What `docker login` stored for the reference's registry, unless it used a credential helper.
fn docker_login(reference: &Reference) -> Option<Credentials> {
    let directory = variable("DOCKER_CONFIG")
        .map(PathBuf::from)
        .or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let config: Value = serde_json::from_str(&read_text(&directory.join("config.json")).ok()?).ok()?;
    let is_ours = |url: &str| {
        let host = url.rsplit("://").next().and_then(|rest| rest.split('/').next()).unwrap_or(url);
        host == reference.registry || (host, reference.registry.as_str()) == ("index.docker.io", "docker.io")
    };
    let (_, entry) = config["auths"].as_object()?.iter().find(|(url, _)| is_ours(url))?;
    let pair = String::from_utf8(BASE64_STANDARD.decode(entry["auth"].as_str()?).ok()?).ok()?;
    pair.split_once(':')
        .map(|(username, password)| Credentials { username: username.into(), password: password.into() })
}
