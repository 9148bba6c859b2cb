//! Reads of layers from other nodes. Only the API server knows the cluster, so it relays them for the daemon.
//!
//! An answer is the whole layer's size in 8 bytes, followed by the range's bytes. An empty answer is a failure.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_store::{Neighbours, Piece};
use aenv_types::LayerId;
use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::wire::Request;

/// Bounds the wait for an API server that has stopped without closing its socket.
const RELAY_TIMEOUT: Duration = Duration::from_secs(8);

/// The socket on which the API server takes the daemon's reads. Outside a cluster, nothing listens on it.
pub(crate) struct Relay(PathBuf);

impl Relay {
    pub(crate) fn in_directory(directory: &Path) -> Self {
        Self(directory.join("relay"))
    }

    pub(crate) fn serve<F: Future<Output = Option<Bytes>> + Send>(
        &self,
        fetch: impl Fn(LayerId, Range<u64>) -> F + Send + Sync + 'static,
    ) -> io::Result<()> {
        let listener = aenv_host::listen(&self.0)?;
        let listener = listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener))?;
        let fetch = Arc::new(fetch);
        let answer = move |stream: UnixStream| {
            let fetch = fetch.clone();
            async move {
                let mut stream = BufReader::new(stream);
                let mut line = String::new();
                stream.read_line(&mut line).await.ok()?;
                let Request::ReadLayer { layer, range } = serde_json::from_str(&line).ok()? else {
                    return None;
                };
                stream.write_all(&fetch(layer, range).await?).await.ok()
            }
        };
        tokio::spawn(async move {
            loop {
                match listener.accept().await {
                    Ok((stream, _)) => drop(tokio::spawn(answer(stream))),
                    Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
                }
            }
        });
        Ok(())
    }
}

impl Neighbours for Relay {
    fn fetch(&self, layer: &LayerId, range: Range<u64>) -> Option<Piece> {
        let mut stream = aenv_host::connect_blocking(&self.0).ok()?;
        let start = range.start;
        let line = serde_json::to_string(&Request::ReadLayer { layer: layer.clone(), range }).ok()? + "\n";
        stream.set_read_timeout(Some(RELAY_TIMEOUT)).and_then(|()| stream.write_all(line.as_bytes())).ok()?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).ok()?;
        let size = u64::from_le_bytes(*answer.first_chunk()?);
        Some(Piece { start, size, bytes: Bytes::from(answer).slice(8..) })
    }
}

pub(crate) fn answer_with(piece: &Piece, mut stream: impl Write) -> io::Result<()> {
    stream.write_all(&piece.size.to_le_bytes()).and_then(|()| stream.write_all(&piece.bytes))
}
