//! `aenv volume`.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::{Body, Method, RequestBuilder};
use serde_json::json;
use tokio_util::io::ReaderStream;

use crate::cli::VolumeCommand;
use crate::connection::{Connection, text};
use crate::output::{print, print_body, print_list};

const UPLOADS_AT_ONCE: usize = 8;

pub(super) async fn volume(server: &Connection, command: VolumeCommand, as_table: bool) -> Result<()> {
    use VolumeCommand::*;
    match command {
        Create { name, limit } => print(text(
            &server.post(&["volumes"], &json!({"name": name, "maxBytes": limit})).await?,
            "volumeID",
        )?),
        List { name: None, .. } => {
            let columns =
                [("NAME", "name"), ("USED", "usedBytes"), ("LIMIT", "maxBytes"), ("ID", "volumeID")];
            print_list(&server.get(&["volumes"]).await?, as_table, &columns)
        }
        List { name: Some(name), path } => {
            let request = Volume::find(server, &name).await?.request(Method::GET, "dir", &path);
            let columns = [("NAME", "name"), ("TYPE", "type"), ("SIZE", "size"), ("MODIFIED", "mtime")];
            print_list(&server.send(request).await?.json().await?, as_table, &columns)
        }
        Limit { name, size } => {
            let id = Volume::find(server, &name).await?.id;
            let request = server.request(Method::PUT, &["aenv", "v1", "volumes", &id, "limit"]);
            server.send(request.json(&json!({"maxBytes": size}))).await.map(drop)
        }
        Put { name, source, path } => Volume::find(server, &name).await?.put(&source, path).await,
        Cat { name, path } => {
            print_body(
                server.send(Volume::find(server, &name).await?.request(Method::GET, "file", &path)).await?,
            )
            .await
        }
        Delete { name, path: None } => {
            server.delete(&["volumes", &Volume::find(server, &name).await?.id]).await
        }
        Delete { name, path: Some(path) } => server
            .send(Volume::find(server, &name).await?.request(Method::DELETE, "path", &path))
            .await
            .map(drop),
    }
}

struct Volume<'a> {
    server: &'a Connection,
    id: String,
    token: String,
}

impl<'a> Volume<'a> {
    async fn find(server: &'a Connection, name_or_id: &str) -> Result<Self> {
        let all = server.get(&["volumes"]).await?;
        let named = all.as_array().into_iter().flatten().find(|volume| volume["name"] == name_or_id);
        let volume =
            server.get(&["volumes", named.map_or(Ok(name_or_id), |it| text(it, "volumeID"))?]).await?;
        Ok(Self { server, id: text(&volume, "volumeID")?.into(), token: text(&volume, "token")?.into() })
    }

    fn request(&self, method: Method, route: &str, path: &str) -> RequestBuilder {
        self.server
            .request(method, &["volumecontent", &self.id, route])
            .bearer_auth(&self.token)
            .query(&[("path", path)])
    }

    /// All is listed before anything is sent, so that a file which cannot be copied leaves the volume as it was.
    async fn put(&self, source: &Path, path: String) -> Result<()> {
        let (mut waiting, mut all) = (vec![(source.to_owned(), path)], Vec::new());
        while let Some((source, path)) = waiting.pop() {
            let cannot_read = || format!("cannot read {}", source.display());
            let file = fs::metadata(&source).with_context(cannot_read)?;
            if file.is_dir() && (all.is_empty() || !source.is_symlink()) {
                for entry in fs::read_dir(&source).with_context(cannot_read)? {
                    let name = entry?.file_name();
                    let name =
                        name.to_str().with_context(|| format!("{} is not named in UTF-8", name.display()))?;
                    waiting.push((source.join(name), format!("{path}/{name}")));
                }
            } else if !file.is_file() {
                bail!(
                    "{} is no file and no plain directory: move it away, or copy it from a sandbox",
                    source.display()
                );
            }
            all.push((source, path, file));
        }
        let send = async |(source, path, file): (std::path::PathBuf, String, fs::Metadata)| {
            let request = if file.is_dir() {
                self.request(Method::POST, "dir", &path)
            } else {
                let content = tokio::fs::File::open(&source)
                    .await
                    .with_context(|| format!("cannot read {}", source.display()))?;
                // Any user of a sandbox may use it, as with the default modes.
                let mode = if file.permissions().mode() & 0o100 != 0 { 0o777 } else { 0o666 };
                let body = Body::wrap_stream(ReaderStream::with_capacity(content, 256 << 10));
                self.request(Method::PUT, "file", &path).query(&[("mode", mode)]).body(body)
            };
            self.server.send(request.query(&[("force", true)])).await.map(drop)
        };
        stream::iter(all).map(Ok).try_for_each_concurrent(UPLOADS_AT_ONCE, send).await
    }
}
