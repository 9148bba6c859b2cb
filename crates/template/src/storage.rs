//! Decides whether a project may store more. There are two limits.
//!
//! - Its quota, if it has one. The project's cached steps and uploads are evicted to make room under it.
//! - The home's disk. Imports, uploads and build steps leave a [reserve](aenv_store::DiskSpace::reserve) free for the catalog and for
//!   running sandboxes. Besides that, a project leaves as much free as it stores already, up to a second reserve.
//!   So the projects that store the most are refused first, and the others can go on.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::time::{Duration, SystemTime};

use aenv_catalog::{Excess, Hold, HoldKind, ProjectCatalog, Quota, Shortfall};
use aenv_image::{Converter, Digest};
use aenv_store::Store;
use aenv_sync::blocking;
use aenv_types::{GcRoot, Holder, Id, Project, Snapshot};
use tokio::runtime::Handle;
use tokio::sync::OnceCell;

use crate::spool::Spool;
use crate::{Error, Result};

/// How long a layer counts in a quota before a template takes it. Garbage collection spares it for as long.
pub(crate) const UNCLAIMED_LIFETIME: Duration = crate::GC_GRACE;
/// Limits the time for measuring layers, because a snapshot must not wait for a store that is unreachable.
const MEASURE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why the home's disk takes no more of a project's imports, uploads and build steps.
#[derive(Debug, thiserror::Error)]
pub enum DiskShortage {
    #[error(
        "the server's disk is nearly full, and its last {reserve_mib} MiB are kept for running sandboxes: \
         delete templates or snapshots and run `aenv store gc`, or give the server's home more space"
    )]
    Reserve { reserve_mib: u64 },
    #[error(
        "the server's disk is nearly full, and the project {project} stores {stored_mib} MiB, so the rest is kept \
         for projects that store less: delete templates or snapshots, or give the server's home more space"
    )]
    Share { project: Project, stored_mib: u64 },
}

/// One project's stored bytes.
#[derive(Clone)]
pub struct Storage {
    pub(crate) catalog: ProjectCatalog,
    pub(crate) store: Store,
}

/// A project's limits for one import, upload or step. It keeps the quota as it was when that work began.
pub struct Allowance {
    storage: Storage,
    quota: Quota,
    /// Summing these is slow for a large project, so it is done once, and only when the disk is nearly full.
    stored_bytes: OnceCell<u64>,
}

impl Storage {
    /// Fails if the project is over its quota already, which spares the caller work whose result could not be kept.
    pub async fn check(&self) -> Result<Allowance> {
        let quota = self.catalog.quota().await?;
        if quota.storage_bytes().is_some() {
            let objects = BTreeMap::new();
            let empty = Hold { id: Id::random(), kind: HoldKind::Import, objects, lifetime: Duration::ZERO };
            self.admit(&empty).await?;
        }
        Ok(Allowance { storage: self.clone(), quota, stored_bytes: OnceCell::new() })
    }

    /// Adds `hold` under the quota, evicting caches if need be. Returns the evicted uploads, whose files can be deleted.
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

    /// Renews a hold, and returns whether it exists.
    pub async fn renew(&self, id: &Id, lifetime: Duration) -> Result<bool> {
        Ok(self.catalog.renew_hold(id, lifetime).await?)
    }

    /// Describes a hold on all the layers of `snapshot`, except the registry-backed ones.
    pub async fn hold_on(
        &self,
        id: &Id,
        kind: HoldKind,
        snapshot: &Snapshot,
        lifetime: Duration,
    ) -> Result<Hold> {
        let image = snapshot.image.layers.iter().filter(|layer| layer.registry_image.is_none());
        let mut objects: BTreeMap<_, _> = image.map(|layer| (layer.id.clone().into(), layer.size)).collect();
        let mut uploaded = Vec::new();
        for layer in snapshot.disk.iter().chain(snapshot.memory.iter().flat_map(|memory| &memory.layers)) {
            let bytes = self.store.staged_layer_bytes(layer);
            uploaded.extend(bytes.is_none().then(|| layer.clone().into()));
            objects.insert(layer.clone().into(), bytes.unwrap_or(0));
        }
        let measured = tokio::time::timeout(MEASURE_TIMEOUT, self.measure(uploaded, &mut objects)).await;
        measured.unwrap_or(Ok(()))?;
        Ok(Hold { id: id.clone(), kind, objects, lifetime })
    }

    /// Asks the store for the sizes of layers that reached it without a hold, such as those of an earlier pause.
    async fn measure(&self, layers: Vec<Id>, sizes: &mut BTreeMap<Id, u64>) -> Result<()> {
        if layers.is_empty() || self.catalog.quota().await?.storage_mib.is_none() {
            return Ok(());
        }
        let counted = self.catalog.counted_objects(&layers).await?;
        for layer in layers.into_iter().filter(|layer| !counted.contains(layer)) {
            let (store, id) = (self.store.clone(), layer.clone().into());
            sizes.insert(layer, blocking(move || store.stored_layer_bytes(&id)).await.unwrap_or(0));
        }
        Ok(())
    }
}

impl Allowance {
    /// Refuses `bytes` that have yet to be stored, if the quota or the disk cannot take them.
    pub async fn check(&self, bytes: u64) -> Result<()> {
        self.check_quota(bytes)?;
        self.check_disk(bytes).await
    }

    /// Refuses a number of bytes that would be too many even if the project stored nothing else.
    pub fn check_quota(&self, bytes: u64) -> Result<()> {
        match self.quota.storage_bytes() {
            Some(limit) if bytes > limit => {
                Err(Error::OverQuota(Excess::of_storage(self.storage.catalog.project(), self.quota, bytes)))
            }
            _ => Ok(()),
        }
    }

    /// Refuses to write `bytes` more to the home's disk unless enough stays free. See the module's comment.
    pub async fn check_disk(&self, bytes: u64) -> Result<()> {
        let disk = self.storage.store.staging_disk();
        let reserve = disk.reserve();
        let left = disk.free.saturating_sub(bytes);
        if left < reserve {
            return Err(DiskShortage::Reserve { reserve_mib: reserve >> 20 }.into());
        }
        if left >= 2 * reserve {
            return Ok(());
        }
        let catalog = &self.storage.catalog;
        let stored = *self.stored_bytes.get_or_try_init(|| catalog.stored_bytes()).await?;
        if left - reserve < stored {
            let project = catalog.project().clone();
            return Err(DiskShortage::Share { project, stored_mib: stored.div_ceil(1 << 20) }.into());
        }
        Ok(())
    }

    /// Converts a layer and counts it. This blocks, and belongs in the job that goes on when a client hangs up.
    pub(crate) fn convert(&self, converter: &Converter, digest: &Digest, spool: Spool) -> Result<()> {
        let mut blob = DiskChecked { spool, allowance: self, refusal: None };
        let converted = converter.convert(digest, &mut blob);
        blob.refusal.map_or(converted.map_err(Error::from), Err)?;

        let Some(layer) = converter.layer(digest)? else { return Ok(()) };
        let objects = [(layer.id.clone().into(), layer.size)].into();
        let hold =
            Hold { id: layer.id.into(), kind: HoldKind::Import, objects, lifetime: UNCLAIMED_LIFETIME };
        Handle::current().block_on(async {
            let admitted = self.storage.admit(&hold).await;
            // The layer is stored by now, so it counts even if it does not fit.
            if let Err(Error::OverQuota(_)) = admitted {
                self.storage.catalog.hold(&hold).await?;
            }
            admitted.map(drop).map_err(blame_layer)
        })
    }
}

/// Reports a layer that does not fit the quota as a layer that is too large.
pub(crate) fn blame_layer(error: Error) -> Error {
    match error {
        Error::OverQuota(_) => aenv_image::Error::OverLimit(error.to_string()).into(),
        other => other,
    }
}

/// A layer's bytes, which break off once their conversion has left too little of the disk.
struct DiskChecked<'a> {
    spool: Spool,
    allowance: &'a Allowance,
    refusal: Option<Error>,
}

impl Read for DiskChecked<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if let Err(refusal) = Handle::current().block_on(self.allowance.check_disk(0)) {
            self.refusal = Some(refusal);
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.spool.file.read(buffer)
    }
}
