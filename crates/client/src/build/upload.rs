//! Sending a context's files as they are packed.

use std::io::BufWriter;

use aenv_dockerfile::Upload;
use anyhow::Result;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use indicatif::ProgressBar;
use reqwest::{Body, Method};
use tokio::sync::oneshot;
use tokio_util::io::{ReaderStream, SyncIoBridge};

use crate::connection::Connection;
use crate::output::is_broken_pipe;
use crate::progress;

const CHUNK: usize = 256 << 10;

pub(super) async fn send_missing(server: &Connection, uploads: Vec<Upload>) -> Result<()> {
    let bar = progress::bytes("Uploading", None);
    for upload in uploads {
        let key = upload.key().clone();
        let path = ["aenv", "v1", "uploads", key.as_str()];
        if server.find(&path).await?.is_none() {
            send(server, &path, upload, &bar).await?;
        }
    }
    Ok(())
}

async fn send(server: &Connection, path: &[&str], upload: Upload, bar: &ProgressBar) -> Result<()> {
    let (writer, reader) = tokio::io::duplex(CHUNK);
    let (confirm, confirmation) = oneshot::channel();
    let output = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(writer));
    let packing =
        tokio::task::spawn_blocking(move || upload.write(output).map(|()| _ = confirm.send(Bytes::new())));
    // The body ends in an error unless packing succeeded, so the server never keeps a partial upload.
    let end = stream::once(async { confirmation.await.map_err(std::io::Error::other) });
    let body =
        Body::wrap_stream(progress::counted(ReaderStream::with_capacity(reader, CHUNK).chain(end), bar));
    let Err(failure) = server.send(server.request(Method::PUT, path).body(body)).await else { return Ok(()) };
    // A failure on either side breaks the other, so report the one that came first.
    match packing.await? {
        Err(cause) if !is_broken_pipe(&cause) => Err(cause),
        _ => Err(failure),
    }
}
