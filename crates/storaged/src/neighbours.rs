//! Reads of layers that pass between nodes. Only the API server knows the cluster, so they pass through it.
//!
//! An answer is the whole layer's size, in 8 bytes, and then the bytes of the range. No answer is a failure.

use std::io::{self, Read, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use aenv_store::{Neighbours, Piece};
use aenv_types::Id;
use bytes::Bytes;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::wire::Request;

/// For an API server that has stopped without closing its socket.
const TIMEOUT: Duration = Duration::from_secs(8);

/// The volume server's way to the API server. A single node's does not listen.
pub(crate) struct Relay(PathBuf);

impl Relay {
    pub(crate) fn in_directory(directory: &Path) -> Self {
        Self(directory.join("relay"))
    }

    pub(crate) fn serve<F: Future<Output = Option<Bytes>> + Send>(
        &self,
        fetch: impl Fn(Id, Range<u64>) -> F + Send + Sync + 'static,
    ) -> io::Result<()> {
        let (listener, fetch) = (aenv_host::listen(&self.0)?, Arc::new(fetch));
        let listener = listener.set_nonblocking(true).and_then(|()| UnixListener::from_std(listener))?;
        let answer = move |stream: UnixStream| {
            let (mut stream, mut line, fetch) = (BufReader::new(stream), String::new(), fetch.clone());
            async move {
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
    fn fetch(&self, layer: &Id, range: Range<u64>) -> Option<Piece> {
        let (mut stream, start, mut answer) =
            (aenv_host::connect_blocking(&self.0).ok()?, range.start, Vec::new());
        let line = serde_json::to_string(&Request::ReadLayer { layer: layer.clone(), range }).ok()? + "\n";
        stream.set_read_timeout(Some(TIMEOUT)).and_then(|()| stream.write_all(line.as_bytes())).ok()?;
        stream.read_to_end(&mut answer).ok()?;
        let size = u64::from_le_bytes(*answer.first_chunk()?);
        Some(Piece { start, size, bytes: Bytes::from(answer).slice(8..) })
    }
}

pub(crate) fn answer_with(piece: &Piece, mut stream: impl Write) -> io::Result<()> {
    stream.write_all(&piece.size.to_le_bytes()).and_then(|()| stream.write_all(&piece.bytes))
}
