//! Registry-backed layers, which stay in their registry and are read by range requests.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, Mutex};

use aenv_store::{LayerFile, Layers, Origin, Piece, Runner};
use aenv_sync::{InUse, lock};
use aenv_types::{Id, RegistryImage};
use reqwest::StatusCode;
use reqwest::header::CONTENT_RANGE;

use super::pull::{Registries, Registry};
use crate::{Digest, Error, Result};

/// A server that ignores `Range` sends the blob from its start each time, so this much around the range is kept.
const READ_AROUND: u64 = 16 << 20;

pub struct RegistryBlobs(Arc<Clients>);

struct Clients {
    registries: Registries,
    runner: Runner,
    /// The blobs of one image share a client, and so its token and connections.
    by_login: InUse<Id, Registry>,
}

impl RegistryBlobs {
    pub fn new(registries: Registries) -> io::Result<Self> {
        Ok(Self(Arc::new(Clients { registries, runner: Runner::new()?, by_login: InUse::default() })))
    }

    /// Opens the image's layers, lowest first.
    pub fn files(&self, layers: &Arc<Layers>, registry_image: &RegistryImage) -> Result<Vec<Arc<LayerFile>>> {
        let registry = self.0.get(registry_image)?;
        let file = |blob: &aenv_types::Blob| {
            let remote = Remote {
                clients: self.0.clone(),
                registry_image: RegistryImage { blobs: Vec::new(), ..registry_image.clone() },
                registry: registry.clone().into(),
                digest: blob.digest.clone().try_into()?,
                size: blob.size,
            };
            Ok(layers.file(&registry_image.id_of(blob), Some(Arc::new(remote))))
        };
        registry_image.blobs.iter().map(file).collect()
    }
}

impl Clients {
    /// Returns a client that uses the most recently saved login.
    fn get(&self, registry_image: &RegistryImage) -> Result<Arc<Registry>> {
        let repository = &registry_image.repository;
        let login = self.registries.saved_login(&registry_image.login_name());
        self.by_login.get_or_try(Id::derived(&[repository.as_bytes(), &login]), || {
            Ok(Arc::new(self.registries.open(repository.parse()?, serde_json::from_slice(&login).ok())?))
        })
    }
}

struct Remote {
    clients: Arc<Clients>,
    registry_image: RegistryImage,
    registry: Mutex<Arc<Registry>>,
    digest: Digest,
    size: u64,
}

impl Origin for Remote {
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece> {
        let registry = lock(&self.registry).clone();
        let read = read_range(registry, self.digest.clone(), self.size, range);
        match self.clients.runner.run(async move { Ok(read.await) })? {
            Err(Error::NotFound(message)) => Err(io::Error::new(ErrorKind::NotFound, message)),
            // An expired login counts as an outage, which ends when a pull saves a new one.
            Err(Error::Denied(message)) => {
                *lock(&self.registry) = self.clients.get(&self.registry_image).map_err(io::Error::other)?;
                Err(io::Error::other(message))
            }
            outcome => outcome.map_err(io::Error::other),
        }
    }

    fn registry(&self) -> Option<&str> {
        self.registry_image.repository.split('/').next()
    }
}

async fn read_range(registry: Arc<Registry>, digest: Digest, size: u64, range: Range<u64>) -> Result<Piece> {
    let (start, end) = (range.start, range.end.min(size));
    let asked = format!("bytes={start}-{}", end.saturating_sub(1));
    let mut response = registry.get(&format!("blobs/{digest}"), Some(&asked)).await?;
    let stated = response.headers().get(CONTENT_RANGE).and_then(|value| value.to_str().ok());
    let starts_as_asked = stated.is_some_and(|stated| stated.starts_with(&format!("bytes {start}-")));
    let (mut position, kept) = match response.status() {
        StatusCode::PARTIAL_CONTENT if starts_as_asked => (start, start..end),
        StatusCode::OK => (0, start.saturating_sub(READ_AROUND)..size.min(end + READ_AROUND)),
        _ => return Err(Error::Registry("the registry sent another range than was asked for".into())),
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
