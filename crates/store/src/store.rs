//! Objects by shelf and ID, whether they are still staged or in the bucket.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, SystemTime};

use aenv_sync::lock;
use aenv_types::{BaseSnapshotRoot, GcRoot, Holder, Id, LayerId, ManifestId, Snapshot};
use bytes::Bytes;
use serde::de::DeserializeOwned;

use crate::bucket::{self, Bucket, REQUESTS_AT_ONCE};
use crate::collect::{Hold, MARK_BITS, collect};
use crate::metadata_cache::MetadataCache;
use crate::reserve::refill_spare_files;
use crate::staging::{Staging, holder_of};
use crate::{Collected, Conversion, DiskSpace, Shelf, about, document, in_parallel};

/// A server may die without notice, so its holds expire unless it renews them.
const HOLD_LIFETIME: Duration = Duration::from_secs(7 * 24 * 3600);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(20);
const MAX_REMEMBERED_BYTES: usize = 16 << 20;

/// Layers, states and manifests never change, and their IDs are never used twice.
#[derive(Clone)]
pub struct Store {
    staging: Arc<Staging>,
    bucket: Arc<dyn Bucket>,
    /// Recent manifests and states of a remote bucket, and their total size.
    remembered: Arc<Mutex<(HashMap<String, Bytes>, usize)>>,
    metadata_cache: Option<Arc<MetadataCache>>,
}

impl Store {
    /// `location` is a directory or `s3://BUCKET/PREFIX`. Nothing is sent to it yet.
    pub fn open(location: &str, staging: &Path) -> io::Result<Self> {
        let staged = Staging::open(staging).map_err(|error| about(staging.display(), &error))?;
        let bucket = bucket::open(location, staging)
            .map_err(|error| about(format!("the store {location}"), &error))?;
        Ok(Self { staging: Arc::new(staged), bucket, remembered: Arc::default(), metadata_cache: None })
    }

    /// Keeps copies of a remote bucket's manifests and states in `directory`.
    #[must_use]
    pub fn with_metadata_cache(self, directory: PathBuf) -> Self {
        Self { metadata_cache: self.is_remote().then(|| Arc::new(MetadataCache::new(directory))), ..self }
    }

    /// Stages `file`, which must never change again. It is linked, not copied, if it is on the same filesystem.
    pub fn put_file(&self, shelf: Shelf, id: &Id, file: &Path) -> io::Result<()> {
        fs::hard_link(file, self.staging.path(shelf, id.as_str()))
            .or_else(|_| self.put_with(shelf, id, |out| io::copy(&mut File::open(file)?, out).map(drop)))
    }

    /// Removes a staged object that nothing refers to.
    pub fn unstage(&self, shelf: Shelf, id: &Id) -> io::Result<()> {
        self.staging.remove(shelf, id.as_str())
    }

    /// Stages what `write` writes.
    pub fn put_with(
        &self,
        shelf: Shelf,
        id: &Id,
        write: impl FnOnce(&mut File) -> io::Result<()>,
    ) -> io::Result<()> {
        self.staging.put(shelf, id.as_str(), write)
    }

    /// Stages a VMM's state under a new ID.
    pub fn put_state(&self, state: Bytes) -> io::Result<Id> {
        let id = Id::random();
        self.put_with(Shelf::States, &id, |file| file.write_all(&state))?;
        self.remember(Shelf::States.key(&id), state);
        Ok(id)
    }

    /// Stages a manifest under a new ID.
    pub fn put_manifest(&self, manifest: &Snapshot) -> io::Result<ManifestId> {
        let id = ManifestId::random();
        let bytes = document::encode_manifest(manifest)?;
        self.put_with(Shelf::Manifests, &id, |file| file.write_all(&bytes))?;
        self.remember(Shelf::Manifests.key(&id), bytes.into());
        Ok(id)
    }

    pub fn put_conversion(&self, id: &Id, conversion: &Conversion) -> io::Result<()> {
        let bytes = document::encode(conversion)?;
        self.put_with(Shelf::Conversions, id, |file| file.write_all(&bytes))
    }

    /// Replaces the holder's GC root, and starts the upload of all that the root needs.
    pub fn put_root(&self, holder: &Id, root: &GcRoot) -> io::Result<()> {
        self.staging.put_root(holder, &document::encode(root)?)
    }

    pub fn put_base_snapshot_root(&self, holder: &Id, root: &BaseSnapshotRoot) -> io::Result<()> {
        self.staging.put_root(holder, &document::encode(root)?)
    }

    pub fn manifest(&self, id: &ManifestId) -> io::Result<Snapshot> {
        if let Some(bytes) = self.local(Shelf::Manifests, id)? {
            return document::decode(&bytes);
        }
        let open = |bytes: Bytes| {
            document::decode(&bytes).inspect(|_| self.keep_fetched(Shelf::Manifests, id, bytes))
        };
        self.bucket.fetch(&Shelf::Manifests.key(id), open)
    }

    pub fn state(&self, id: &Id) -> io::Result<Bytes> {
        if let Some(bytes) = self.local(Shelf::States, id)? {
            return Ok(bytes);
        }
        self.bucket.state(id).inspect(|bytes| self.keep_fetched(Shelf::States, id, bytes.clone()))
    }

    /// Returns `None` if the conversion is missing or retired.
    pub fn conversion(&self, id: &Id) -> io::Result<Option<Conversion>> {
        let conversion = match self.staging.document::<Conversion>(Shelf::Conversions, id.as_str())? {
            Some(conversion) => Some(conversion),
            None => self.bucket.document(Shelf::Conversions, id)?,
        };
        Ok(conversion.filter(|conversion| conversion.retired_at.is_none()))
    }

    pub fn root(&self, holder: &Id) -> io::Result<Option<GcRoot>> {
        self.latest_root(holder)
    }

    pub fn base_snapshot_root(&self, holder: &Id) -> io::Result<Option<BaseSnapshotRoot>> {
        self.latest_root(holder)
    }

    fn latest_root<T: DeserializeOwned>(&self, holder: &Id) -> io::Result<Option<T>> {
        let suffix = format!("-{holder}");
        let waiting = self.staging.names(Shelf::Roots)?.into_iter().rfind(|name| name.ends_with(&suffix));
        match waiting.map(|name| self.staging.document(Shelf::Roots, &name)).transpose()?.flatten() {
            Some(root) => Ok(Some(root)),
            None => self.bucket.document(Shelf::Roots, holder),
        }
    }

    /// The holders that have a GC root in staging.
    pub fn staged_holders(&self) -> io::Result<BTreeSet<Id>> {
        Ok(self.staging.names(Shelf::Roots)?.iter().filter_map(|entry| holder_of(entry)).collect())
    }

    /// The IDs on a shelf of the bucket, in any order.
    pub fn ids(&self, shelf: Shelf) -> impl Iterator<Item = io::Result<Id>> + Send {
        self.bucket.ids(shelf)
    }

    /// Passes each holder's GC root in the bucket to `visit`, from several threads. A missing root is `None`.
    pub fn each_root(
        &self,
        holders: impl Iterator<Item = io::Result<Id>> + Send,
        visit: impl Fn(Id, Option<io::Result<GcRoot>>) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        in_parallel(holders, REQUESTS_AT_ONCE, |holder| {
            let holder = holder?;
            let root = self.bucket.document(Shelf::Roots, &holder).transpose();
            visit(holder, root)
        })
    }

    /// Whether the manifest, and the GC root that first named it, are in the bucket.
    pub fn is_durable(&self, manifest: &ManifestId) -> bool {
        !self.staging.contains(Shelf::Manifests, manifest.as_str())
            && !self.staging.lost_file(manifest.as_str()).exists()
    }

    pub fn staged_bytes(&self) -> u64 {
        self.staging.bytes()
    }

    /// The layer's size, if it is still in staging. This never waits for the bucket.
    pub fn staged_layer_bytes(&self, id: &LayerId) -> Option<u64> {
        let file = self.staging.path(Shelf::Layers, id.as_str()).metadata().ok()?;
        // A sealed layer may have holes.
        Some(file.len().min(file.blocks() * 512))
    }

    /// The layer's size in the bucket.
    pub fn stored_layer_bytes(&self, id: &LayerId) -> io::Result<u64> {
        self.bucket.size(Shelf::Layers, id)
    }

    /// How many GC roots and conversions are not yet in the bucket.
    pub fn waiting(&self) -> io::Result<usize> {
        Ok(self.staging.waiting()?.len())
    }

    /// The uploader's last error, for as long as any upload fails.
    pub fn upload_error(&self) -> Option<String> {
        self.general_upload_error().or_else(|| fs::read_to_string(self.staging.stuck_upload_file()).ok())
    }

    /// The same, for as long as all uploads fail.
    pub fn general_upload_error(&self) -> Option<String> {
        fs::read_to_string(self.staging.upload_error_file()).ok()
    }

    /// Replaces the holder's hold, straight in the bucket. No collection that starts afterwards deletes `objects`.
    /// With no objects, the hold is deleted.
    ///
    /// An object may leave a hold as soon as a GC root in the bucket needs it, because collections read holds first.
    pub fn hold(&self, holder: &Id, objects: BTreeSet<Id>) -> io::Result<()> {
        if objects.is_empty() {
            return self.bucket.delete(&Shelf::Holds.key(holder));
        }
        let until = SystemTime::now() + HOLD_LIFETIME;
        self.bucket.put_document(Shelf::Holds, holder, &Hold { objects, until })
    }

    /// Deletes what nothing has needed for `grace`, which must be longer than any create or pull takes.
    /// If a hold, a GC root or a manifest cannot be read, nothing that it might refer to is deleted.
    pub fn collect(
        &self,
        grace: Duration,
        also_held: impl Iterator<Item = io::Result<ManifestId>>,
    ) -> io::Result<Collected> {
        collect(self.bucket(), MARK_BITS, grace, also_held)
    }

    /// Stores a permanent marker. Another host can tell that it has the same bucket by finding it with [`Self::root`].
    pub fn mark(&self, mark: &Id) -> io::Result<()> {
        let root = GcRoot { manifests: Vec::new(), holder: Holder::BaseSnapshot };
        self.bucket.put_document(Shelf::Roots, mark, &root)
    }

    /// Measures the disk that holds staging, which is the home's.
    pub fn staging_disk(&self) -> DiskSpace {
        DiskSpace::of(&self.staging.directory)
    }

    /// Sets aside the disk space that deletion and collection need, as far as there is any.
    pub fn refill_reserve(&self) {
        let _ = refill_spare_files(&self.staging.directory);
    }

    /// Waits until every GC root so far is in the bucket, or until uploads have failed for `timeout`.
    pub async fn flush(&self, timeout: Duration) -> io::Result<()> {
        self.wait_until_sent(Shelf::Roots, self.staging.names(Shelf::Roots)?, timeout).await
    }

    /// Like [`Self::flush`], for one holder's roots.
    pub async fn flush_root(&self, holder: &Id, timeout: Duration) -> io::Result<()> {
        let mut own = self.staging.names(Shelf::Roots)?;
        own.retain(|entry| holder_of(entry).as_ref() == Some(holder));
        self.wait_until_sent(Shelf::Roots, own, timeout).await
    }

    /// Like [`Self::flush`], for conversions and their layers.
    pub async fn flush_conversions(&self, timeout: Duration) -> io::Result<()> {
        self.wait_until_sent(Shelf::Conversions, self.staging.names(Shelf::Conversions)?, timeout).await
    }

    /// Waits until uploads have made `is_enough` true, or have failed for `timeout`.
    pub fn wait_for_uploads(
        &self,
        timeout: Duration,
        is_enough: impl Fn() -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut last_healthy = Instant::now();
        while !is_enough()? {
            self.check_uploads(&mut last_healthy, timeout)?;
            std::thread::sleep(MIN_POLL_INTERVAL);
        }
        Ok(())
    }

    async fn wait_until_sent(
        &self,
        shelf: Shelf,
        names: impl IntoIterator<Item = String>,
        timeout: Duration,
    ) -> io::Result<()> {
        let began = Instant::now();
        let mut last_healthy = began;
        for name in names {
            while self.staging.contains(shelf, &name) {
                self.check_uploads(&mut last_healthy, timeout)?;
                // Polling slows down with time, because in an outage every paused sandbox of a cluster waits here.
                tokio::time::sleep((began.elapsed() / 8).clamp(MIN_POLL_INTERVAL, Duration::from_secs(1)))
                    .await;
            }
        }
        Ok(())
    }

    fn check_uploads(&self, last_healthy: &mut Instant, timeout: Duration) -> io::Result<()> {
        let Some(cause) = self.upload_error() else {
            *last_healthy = Instant::now();
            return Ok(());
        };
        if last_healthy.elapsed() < timeout {
            return Ok(());
        }
        Err(io::Error::other(format!("uploads to the store fail, and will be tried again: {cause}")))
    }

    /// Whether the bucket is anywhere but on the home's own filesystem.
    pub fn is_remote(&self) -> bool {
        self.bucket.is_remote()
    }

    pub(crate) fn bucket(&self) -> &dyn Bucket {
        &*self.bucket
    }

    pub(crate) fn staging(&self) -> &Staging {
        &self.staging
    }

    /// Reads an object from memory, from staging or from the metadata cache.
    fn local(&self, shelf: Shelf, id: &Id) -> io::Result<Option<Bytes>> {
        let remembered = lock(&self.remembered).0.get(&shelf.key(id)).cloned();
        let fresh =
            remembered.map_or_else(|| self.staging.read(shelf, id.as_str()), |bytes| Ok(Some(bytes)))?;
        let Some(cache) = &self.metadata_cache else { return Ok(fresh) };
        cache.touch(id);
        Ok(fresh.or_else(|| cache.get(id)))
    }

    fn keep_fetched(&self, shelf: Shelf, id: &Id, bytes: Bytes) {
        self.metadata_cache.iter().for_each(|cache| cache.put(id, &bytes));
        self.remember(shelf.key(id), bytes);
    }

    /// Copies a manifest or a state to the metadata cache, once it is uploaded and before it leaves staging.
    pub(crate) fn keep_uploaded(&self, shelf: Shelf, id: &Id) {
        if let (Some(cache), Shelf::Manifests | Shelf::States) = (&self.metadata_cache, shelf)
            && let Ok(Some(bytes)) = self.staging.read(shelf, id.as_str())
        {
            cache.put(id, &bytes);
        }
    }

    fn remember(&self, key: String, bytes: Bytes) {
        if self.is_remote() {
            let (objects, size) = &mut *lock(&self.remembered);
            if *size > MAX_REMEMBERED_BYTES {
                (*objects, *size) = Default::default();
            }
            *size += bytes.len();
            objects.insert(key, bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Store {
        pub(crate) fn in_directory(home: &Path) -> Self {
            Self::open(&home.join("store").to_string_lossy(), &home.join("staging")).unwrap()
        }

        /// The same store, with `wrap` around its bucket.
        pub(crate) fn wrapped<B: Bucket + 'static>(&self, wrap: impl FnOnce(Arc<dyn Bucket>) -> B) -> Self {
            Self { bucket: Arc::new(wrap(self.bucket.clone())), ..self.clone() }
        }
    }
}
