//! What is added to a sandbox from this machine: images for `--layer` and `aenv mount`, and directories as images.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};

use aenv_api_types::{LayerStatus, NewImage, NewMount, Resources, split_layer};
use aenv_guest_protocol::archive;
use aenv_image::{Digest, LocalImage, has_host};
use aenv_sync::blocking;
use aenv_types::Id;
use anyhow::{Context, Result, ensure};
use futures_util::StreamExt;
use reqwest::Method;
use tokio_util::io::ReaderStream;

use crate::connection::Connection;
use crate::{import, lookup, progress};

pub(super) async fn mount(server: &Connection, sandbox: &str, layer: &str) -> Result<()> {
    let (source, path) = split_layer(layer);
    ensure!(path != "/", "say where the files are to show: write {source}:/PATH");
    let id = lookup::sandbox(server, sandbox).await?;
    let request = NewMount { image: ensure_image(server, source).await?, path: path.into() };
    progress::during("Mounting", server.post(&["aenv", "v1", "sandboxes", &id, "mounts"], &request))
        .await
        .map(drop)
}

/// Returns a `--layer` as the server takes it.
pub(super) async fn ensure_layer(server: &Connection, layer: &str) -> Result<String> {
    let (source, path) = split_layer(layer);
    Ok(format!("{}:{path}", ensure_image(server, source).await?))
}

/// Uploads what is local, and pulls an image that names a registry, whose login is here. The server resolves other names.
async fn ensure_image(server: &Connection, source: &str) -> Result<String> {
    let is_directory = source.starts_with(['/', '.'])
        || (Path::new(source).is_dir() && server.find_template(source).await?.is_none());
    if is_directory {
        let directory = fs::canonicalize(source).with_context(|| format!("cannot read {source}"))?;
        ensure!(directory.is_dir(), "{source} is no directory: name the one that holds it");
        return image_of(server, vec![(directory, ".".into())], Owner::Root).await;
    }
    let (name, may_pull) = match LocalImage::open(source).await? {
        Some(local) => (name_by_content(&local.recipe.layers), true),
        None => (lookup::template(server, source).await?, has_host(source)),
    };
    if may_pull && server.find_template(&name).await?.is_none() {
        import::pull(server, source, Some(name.clone()), Resources::default()).await?;
    }
    Ok(name)
}

/// Two files, or a file and a template, may share a name.
fn name_by_content(layers: &[Digest]) -> String {
    format!("layer-{}", Id::derived(&Vec::from_iter(layers.iter().map(|digest| digest.hex().as_bytes()))))
}

pub(super) enum Owner {
    Root,
    /// As in a bind mount.
    Unchanged,
}

/// Makes a template of files, each with its path in the image, and returns its name. The same files give the same one.
pub(super) async fn image_of(
    server: &Connection,
    files: Vec<(PathBuf, PathBuf)>,
    owner: Owner,
) -> Result<String> {
    let owner = matches!(owner, Owner::Root).then_some((0, 0));
    let (mut tar, digest) = blocking(move || {
        let mut tar: File = tempfile::tempfile()?;
        archive::pack_as(owner, files, BufWriter::new(&tar)).context("cannot read the files")?;
        tar.rewind()?;
        let digest = Digest::of_stream(io::BufReader::new(&tar))?;
        anyhow::Ok((tar, digest))
    })
    .await?;
    let name = name_by_content(std::slice::from_ref(&digest));
    if server.find_template(&name).await?.is_some() {
        return Ok(name);
    }
    let path = ["aenv", "v1", "layers", &digest.to_string()];
    if !serde_json::from_value::<LayerStatus>(server.get(&path).await?)?.present {
        let bar = progress::bytes("Uploading", Some(tar.metadata()?.len()));
        tar.rewind()?;
        let content = ReaderStream::with_capacity(tokio::fs::File::from_std(tar), 256 << 10);
        server.upload(server.request(Method::PUT, &path), content.boxed(), &bar).await?;
    }
    let image =
        NewImage { name, layers: vec![digest], config: Default::default(), resources: Resources::default() };
    import::name_of(&server.post(&["aenv", "v1", "images"], &image).await?)
}
