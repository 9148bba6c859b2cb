//! Admission of what a project stores under its quota. Its cached steps and uploads are evicted to make room.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use aenv_catalog::{Excess, Hold, HoldKind, ProjectCatalog, Quota, Shortfall};
use aenv_image::{Converter, Digest};
use aenv_store::Store;
use aenv_types::{GcRoot, Holder, Id, Snapshot};
use tokio::runtime::Handle;

use crate::{Error, Result, blocking};

/// How long something counts before a template takes it. Collection spares it for as long.
pub(crate) const UNCLAIMED_LIFETIME: Duration = crate::GC_GRACE;
/// A snapshot must not wait for a store that is away.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(5);
/// Uploads and imports leave this much of the home's disk to the catalog and to running sandboxes.
pub const MIN_FREE_BYTES: u64 = 128 << 20;

/// One project's stored bytes.
#[derive(Clone)]
pub struct Storage {
    pub(crate) catalog: ProjectCatalog,
    pub(crate) store: Store,
}

/// How much a project may store in all, as its quota was when the work began.
pub struct Allowance {
    storage: Storage,
    quota: Quota,
}

impl Storage {
    /// Spares a caller long work whose result could not be kept.
    pub async fn check(&self) -> Result<Allowance> {
        let quota = self.catalog.quota().await?;
        if quota.storage_bytes().is_some() {
            let objects = BTreeMap::new();
            self.admit(&Hold { id: Id::random(), kind: HoldKind::Import, objects, lifetime: Duration::ZERO })
                .await?;
        }
        Ok(Allowance { storage: self.clone(), quota })
    }

    /// Returns the uploads that were evicted for it, whose files can be deleted.
    pub async fn admit(&self, hold: &Hold) -> Result<Vec<Id>> {
        let mut uploads = Vec::new();
        while let Some(Shortfall { excess, bytes }) = self.catalog.try_hold(hold).await? {
            if excess.is_hopeless() {
                return Err(Error::OverQuota(excess));
            }
            let mut freed = 0;
            while freed < bytes {
                let evicted =
                    self.catalog.evict_hold().await?.ok_or_else(|| Error::OverQuota(excess.clone()))?;
                freed += evicted.freed_bytes;
                match evicted.kind {
                    HoldKind::Step => {
                        let holder = Holder::Ended { at: SystemTime::now() };
                        self.store.put_root(&evicted.id, &GcRoot { manifests: Vec::new(), holder })?;
                    }
                    _ => uploads.push(evicted.id),
                }
            }
        }
        Ok(uploads)
    }

    /// Says whether there is such a hold.
    pub async fn renew(&self, id: &Id, lifetime: Duration) -> Result<bool> {
        Ok(self.catalog.renew_hold(id, lifetime).await?)
    }

    /// A hold on all the layers of `snapshot`, but those that stay in a registry.
    pub async fn hold_on(
        &self,
        id: &Id,
        kind: HoldKind,
        snapshot: &Snapshot,
        lifetime: Duration,
    ) -> Result<Hold> {
        let image = snapshot.image.layers.iter().filter(|layer| layer.registry_image.is_none());
        let mut objects: BTreeMap<_, _> = image.map(|layer| (layer.id.clone(), layer.size)).collect();
        let mut uploaded = Vec::new();
        for layer in snapshot.disk.iter().chain(snapshot.memory.iter().flat_map(|memory| &memory.layers)) {
            let bytes = self.store.staged_layer_bytes(layer);
            uploaded.extend(bytes.is_none().then(|| layer.clone()));
            objects.insert(layer.clone(), bytes.unwrap_or(0));
        }
        let measured = tokio::time::timeout(MEASURE_TIMEOUT, self.measure(uploaded, &mut objects)).await;
        measured.unwrap_or(Ok(()))?;
        Ok(Hold { id: id.clone(), kind, objects, lifetime })
    }

    /// Asks the store about layers that reached it without a hold, such as those of an earlier pause.
    async fn measure(&self, layers: Vec<Id>, sizes: &mut BTreeMap<Id, u64>) -> Result<()> {
        if layers.is_empty() || self.catalog.quota().await?.storage_mib.is_none() {
            return Ok(());
        }
        let counted = self.catalog.counted_objects(&layers).await?;
        for layer in layers.into_iter().filter(|layer| !counted.contains(layer)) {
            let (store, id) = (self.store.clone(), layer.clone());
            sizes.insert(layer, blocking(move || store.stored_layer_bytes(&id)).await.unwrap_or(0));
        }
        Ok(())
    }
}

impl Allowance {
    /// Refuses a number of bytes that would be too many even if the project stored nothing else.
    pub fn check(&self, bytes: u64) -> Result<()> {
        match self.quota.storage_bytes() {
            Some(limit) if bytes > limit => {
                Err(Error::OverQuota(Excess::of_storage(self.storage.catalog.project(), self.quota, bytes)))
            }
            _ => Ok(()),
        }
    }

    /// Converts a layer and counts it. This blocks, and belongs in the job that goes on when a client hangs up.
    pub(crate) fn convert(
        &self,
        converter: &Converter,
        digest: &Digest,
        blob: impl Read,
        free_bytes: impl Fn() -> u64,
    ) -> aenv_image::Result<()> {
        let check = |bytes| match self.check(bytes) {
            Err(error) => Err(error.to_string()),
            Ok(()) if free_bytes() < MIN_FREE_BYTES => {
                Err("the server's disk has no space left for this layer: free some, and try again".into())
            }
            Ok(()) => Ok(()),
        };
        let mut blob = Metered { blob, check, bytes: 0, refusal: None };
        let converted = converter.convert(digest, &mut blob);
        blob.refusal.map_or(converted, |refusal| Err(aenv_image::Error::OverLimit(refusal)))?;

        let Some(layer) = converter.layer(digest)? else { return Ok(()) };
        let objects = [(layer.id.clone(), layer.size)].into();
        let hold = Hold { id: layer.id, kind: HoldKind::Import, objects, lifetime: UNCLAIMED_LIFETIME };
        let count = async {
            let admitted = self.storage.admit(&hold).await;
            // The layer is stored by now, so it counts even if it does not fit.
            if let Err(Error::OverQuota(_)) = admitted {
                self.storage.catalog.hold(&hold).await?;
            }
            admitted
        };
        Handle::current().block_on(count).map(drop).map_err(|error| match error {
            Error::OverQuota(_) => aenv_image::Error::OverLimit(error.to_string()),
            other => io::Error::other(other).into(),
        })
    }
}

/// Breaks off once `check` refuses the bytes that have been read so far.
struct Metered<R, F> {
    blob: R,
    check: F,
    bytes: u64,
    refusal: Option<String>,
}

impl<R: Read, F: Fn(u64) -> std::result::Result<(), String>> Read for Metered<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.blob.read(buffer)?;
        self.bytes += length as u64;
        (self.check)(self.bytes).map(|()| length).map_err(|refusal| {
            self.refusal = Some(refusal);
            io::ErrorKind::StorageFull.into()
        })
    }
}
