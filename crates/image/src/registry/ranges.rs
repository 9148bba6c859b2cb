//! Registry-backed layers, which stay in their registry and are read by range requests.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use aenv_store::{LayerFile, Layers, Origin, Piece, Runner};
use aenv_sync::InUse;
use aenv_types::{Id, RegistryImage};
use reqwest::StatusCode;

use super::login::Source;
use super::pull::start_of;
use crate::{Digest, Error, Registries, Registry, Result};

/// A server that ignores `Range` sends the blob from its start each time, so this much around the range is kept.
const READ_AROUND: u64 = 16 << 20;

pub struct RegistryBlobs {
    registries: Registries,
    runner: Arc<Runner>,
    /// The blobs of one project's repository share a client, and so its token and connections.
    by_login: InUse<Id, Registry>,
}

impl RegistryBlobs {
    pub fn new(registries: Registries) -> io::Result<Self> {
        Ok(Self { registries, runner: Runner::new()?.into(), by_login: InUse::default() })
    }

    /// Opens the image's layers, lowest first.
    pub fn files(&self, layers: &Arc<Layers>, image: &RegistryImage) -> Result<Vec<Arc<LayerFile>>> {
        let registry = self.by_login.get_or_try(image.login_name(), || {
            let saved = Source::Saved(self.registries.logins.join(image.login_name().as_str()));
            Registry::new(&self.registries, &image.repository.parse()?, image.owner.as_deref(), Some(saved))
                .map(Arc::new)
        })?;
        let file = |blob: &aenv_types::Blob| {
            let remote = Remote {
                runner: self.runner.clone(),
                host: image.repository.split('/').next().unwrap_or_default().into(),
                registry: registry.clone(),
                digest: blob.digest.clone().try_into()?,
                size: blob.size,
            };
            Ok(layers.file(&image.id_of(blob), Some(Arc::new(remote))))
        };
        image.blobs.iter().map(file).collect()
    }
}

struct Remote {
    runner: Arc<Runner>,
    host: String,
    registry: Arc<Registry>,
    digest: Digest,
    size: u64,
}

impl Origin for Remote {
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece> {
        let read = read_range(self.registry.clone(), self.digest.clone(), self.size, range);
        match self.runner.run(async move { Ok(read.await) })? {
            Err(Error::NotFound(message)) => Err(io::Error::new(ErrorKind::NotFound, message)),
            // If every login is refused, that counts as an outage. It ends when one of them is replaced.
            outcome => outcome.map_err(io::Error::other),
        }
    }

    fn registry(&self) -> Option<&str> {
        Some(&self.host)
    }
}

async fn read_range(registry: Arc<Registry>, digest: Digest, size: u64, range: Range<u64>) -> Result<Piece> {
    let (start, end) = (range.start, range.end.min(size));
    let asked = format!("bytes={start}-{}", end.saturating_sub(1));
    let mut response = registry.get(&format!("blobs/{digest}"), Some(&asked)).await?;
    let mut position = start_of(&response, start)?;
    let kept = match response.status() {
        StatusCode::OK => start.saturating_sub(READ_AROUND)..size.min(end + READ_AROUND),
        _ => start..end,
    };
    let mut bytes = Vec::new();
    while position < kept.end
        && let Some(chunk) = response.chunk().await?
    {
        let within = |offset: u64| {
            usize::try_from(offset.saturating_sub(position)).unwrap_or(usize::MAX).min(chunk.len())
        };
        bytes.extend_from_slice(&chunk[within(kept.start)..within(kept.end)]);
        position += chunk.len() as u64;
    }
    Ok(Piece { start: kept.start, bytes: bytes.into(), size })
}
