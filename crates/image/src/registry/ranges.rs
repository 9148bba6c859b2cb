//! Blobs that are read where they are, by range requests.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use aenv_store::{Foreign, Id, InUse, LayerFile, Layers, Origin, Piece, Runner};
use reqwest::StatusCode;
use reqwest::header::CONTENT_RANGE;

use super::endpoint::unreachable;
use crate::{Digest, Error, Registries, Registry, Result};

/// A server that ignores `Range` starts from the top each time, so this much on both sides is worth keeping.
const WINDFALL: u64 = 16 << 20;

pub struct ForeignBlobs {
    registries: Registries,
    runner: Arc<Runner>,
    /// So that the blobs of one image share a token and connections.
    clients: InUse<Id, Registry>,
}

impl ForeignBlobs {
    pub fn new(registries: Registries) -> io::Result<Self> {
        Ok(Self { registries, runner: Arc::new(Runner::new()?), clients: InUse::default() })
    }

    /// Lowest first.
    pub fn files(&self, layers: &Arc<Layers>, foreign: &Foreign) -> Result<Vec<Arc<LayerFile>>> {
        let registry = self.client(foreign)?;
        let file = |blob: &aenv_store::Blob| {
            let (registry, runner, digest) =
                (registry.clone(), self.runner.clone(), blob.digest.clone().try_into()?);
            Ok(layers.file(
                &foreign.id_of(blob),
                Some(Arc::new(Remote { registry, runner, digest, size: blob.size })),
            ))
        };
        foreign.blobs.iter().map(file).collect()
    }

    fn client(&self, foreign: &Foreign) -> Result<Arc<Registry>> {
        let (repository, login) = (&foreign.repository, self.registries.saved_login(foreign));
        self.clients.get_or_try(Id::derived(&[repository.as_bytes(), &login]), || {
            Ok(Arc::new(self.registries.open(repository.parse()?, serde_json::from_slice(&login).ok())?))
        })
    }
}

#[derive(Clone)]
struct Remote {
    registry: Arc<Registry>,
    runner: Arc<Runner>,
    digest: Digest,
    size: u64,
}

impl Origin for Remote {
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece> {
        let remote = self.clone();
        self.runner.run(async move {
            remote.read(range).await.map_err(|error| match error {
                Error::NotFound(message) => io::Error::new(ErrorKind::NotFound, message),
                other => io::Error::other(other),
            })
        })
    }
}

impl Remote {
    async fn read(&self, range: Range<u64>) -> Result<Piece> {
        let (start, end) = (range.start, range.end.min(self.size));
        let asked = format!("bytes={start}-{}", end.saturating_sub(1));
        let mut response = self.registry.get(&format!("blobs/{}", self.digest), Some(&asked)).await?;
        let stated = response.headers().get(CONTENT_RANGE).and_then(|value| value.to_str().ok());
        let (mut position, kept) = match response.status() {
            StatusCode::PARTIAL_CONTENT
                if stated.is_some_and(|stated| stated.starts_with(&format!("bytes {start}-"))) =>
            {
                (start, start..end)
            }
            StatusCode::OK => (0, start.saturating_sub(WINDFALL)..self.size.min(end + WINDFALL)),
            _ => return Err(Error::Registry("the registry sent another range than was asked for".into())),
        };
        let mut bytes = Vec::new();
        while position < kept.end
            && let Some(chunk) = response.chunk().await.map_err(|error| unreachable(&error))?
        {
            let within = |offset: u64| {
                usize::try_from(offset.saturating_sub(position)).unwrap_or(usize::MAX).min(chunk.len())
            };
            bytes.extend_from_slice(&chunk[within(kept.start)..within(kept.end)]);
            position += chunk.len() as u64;
        }
        Ok(Piece { start: kept.start, bytes: bytes.into(), size: self.size })
    }
}
