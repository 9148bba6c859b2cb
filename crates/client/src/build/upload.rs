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

use crate::{Connection, progress};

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
    let ((writer, reader), (vouch, verdict)) = (tokio::io::duplex(CHUNK), oneshot::channel());
    let output = BufWriter::with_capacity(CHUNK, SyncIoBridge::new(writer));
    let packing =
        tokio::task::spawn_blocking(move || upload.write(output).map(|()| _ = vouch.send(Bytes::new())));
    // Unless the packer vouches for it, the body breaks off, and the server keeps nothing.
    let end = stream::once(async { verdict.await.map_err(std::io::Error::other) });
    let body =
        Body::wrap_stream(progress::counted(ReaderStream::with_capacity(reader, CHUNK).chain(end), bar));
    let Err(failure) = server.send(server.request(Method::PUT, path).body(body)).await else { return Ok(()) };
    // Each side's failure breaks the other.
    match packing.await? {
        Err(cause) if !crate::is_broken_pipe(&cause) => Err(cause),
        _ => Err(failure),
    }
}
