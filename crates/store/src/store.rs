//! Objects by shelf and ID, whether they are still staged or in the bucket.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_sync::lock;
use aenv_types::{BaseSnapshotRoot, GcRoot, Id, Snapshot};
use bytes::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::bucket::{self, Bucket};
use crate::metadata_cache::MetadataCache;
use crate::staging::{Staging, holder_of};
use crate::{Conversion, about, document, found, in_parallel};

/// How many requests for small objects are in flight when all must be read.
pub(crate) const WIDTH: usize = 16;
const SHORTEST_NAP: Duration = Duration::from_millis(20);
const MAX_REMEMBERED_BYTES: usize = 16 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Shelf {
    Layers,
    /// VMM state files, in the VMM's own format.
    States,
    Manifests,
    Conversions,
    Roots,
    /// What to prefetch of a layer.
    Traces,
    Holds,
    /// Uploads to S3 that are in parts and not finished.
    Multiparts,
    RollCalls,
    Answers,
    Adoptions,
}

impl Shelf {
    pub(crate) const ALL: [Self; 11] = [
        Self::Layers,
        Self::States,
        Self::Manifests,
        Self::Conversions,
        Self::Roots,
        Self::Traces,
        Self::Holds,
        Self::Multiparts,
        Self::RollCalls,
        Self::Answers,
        Self::Adoptions,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Layers => "layers",
            Self::States => "states",
            Self::Manifests => "manifests",
            Self::Conversions => "conversions",
            Self::Roots => "roots",
            Self::Traces => "traces",
            Self::Holds => "holds",
            Self::Multiparts => "multiparts",
            Self::RollCalls => "rollcalls",
            Self::Answers => "answers",
            Self::Adoptions => "adoptions",
        }
    }

    pub(crate) fn key(self, name: impl std::fmt::Display) -> String {
        format!("{}/{name}", self.name())
    }
}

/// Layers, states and manifests never change, and their IDs are never used twice.
#[derive(Clone)]
pub struct Store {
    pub(crate) staging: Arc<Staging>,
    pub(crate) bucket: Arc<dyn Bucket>,
    /// Recent manifests and states from a far bucket, and their total size.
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

    /// Keeps copies of a far bucket's manifests and states in `directory`.
    #[must_use]
    pub fn with_metadata_cache(self, directory: PathBuf) -> Self {
        Self { metadata_cache: self.is_far().then(|| Arc::new(MetadataCache::new(directory))), ..self }
    }

    /// Stages `file`, which must never change again. It is linked, not copied, if it is on the same filesystem.
    pub fn put_file(&self, shelf: Shelf, id: &Id, file: &Path) -> io::Result<()> {
        fs::hard_link(file, self.staging.path(shelf, id.as_str()))
            .or_else(|_| self.put_with(shelf, id, |out| io::copy(&mut File::open(file)?, out).map(drop)))
    }

    /// Takes back an object that nothing names.
    pub fn unstage(&self, shelf: Shelf, id: &Id) -> io::Result<()> {
        fs::remove_file(self.staging.path(shelf, id.as_str()))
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

    /// Stages it under a new ID.
    pub fn put_manifest(&self, manifest: &Snapshot) -> io::Result<Id> {
        let id = Id::random();
        let bytes = self.put_document(Shelf::Manifests, &id, manifest)?;
        self.remember(Shelf::Manifests.key(&id), bytes);
        Ok(id)
    }

    pub fn put_conversion(&self, id: &Id, conversion: &Conversion) -> io::Result<()> {
        self.put_document(Shelf::Conversions, id, conversion).map(drop)
    }

    /// Replaces the holder's root, and starts the upload of all that it needs.
    pub fn put_root(&self, holder: &Id, root: &GcRoot) -> io::Result<()> {
        self.staging.put_root(holder, &document::encode(root)?)
    }

    pub fn put_base_snapshot_root(&self, holder: &Id, root: &BaseSnapshotRoot) -> io::Result<()> {
        self.staging.put_root(holder, &document::encode(root)?)
    }

    pub fn manifest(&self, id: &Id) -> io::Result<Snapshot> {
        if let Some(bytes) = self.near(Shelf::Manifests, id)? {
            return document::decode(&bytes);
        }
        let open = |bytes: Bytes| {
            document::decode(&bytes).inspect(|_| self.keep_fetched(Shelf::Manifests, id, bytes))
        };
        self.fetch(&Shelf::Manifests.key(id), open)
    }

    pub fn state(&self, id: &Id) -> io::Result<Bytes> {
        match self.near(Shelf::States, id)? {
            Some(bytes) => Ok(bytes),
            None => {
                self.stored_state(id).inspect(|bytes| self.keep_fetched(Shelf::States, id, bytes.clone()))
            }
        }
    }

    /// Unless it is retired.
    pub fn conversion(&self, id: &Id) -> io::Result<Option<Conversion>> {
        let conversion = match self.staged(Shelf::Conversions, id.as_str())? {
            Some(bytes) => Some(document::decode::<Conversion>(&bytes)?),
            None => self.stored(Shelf::Conversions, id)?,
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
        match waiting.map(|name| self.staged(Shelf::Roots, &name)).transpose()?.flatten() {
            Some(bytes) => document::decode(&bytes).map(Some),
            None => self.stored(Shelf::Roots, holder),
        }
    }

    /// Those whose roots wait in staging.
    pub fn staged_holders(&self) -> io::Result<BTreeSet<Id>> {
        Ok(self.staging.names(Shelf::Roots)?.iter().filter_map(|entry| holder_of(entry)).collect())
    }

    /// Those that are in the bucket, in any order.
    pub fn ids(&self, shelf: Shelf) -> impl Iterator<Item = io::Result<Id>> + Send {
        // What has no ID is a write that is under way, or was when its writer died.
        self.bucket
            .list(shelf.name())
            .filter_map(|object| object.map(|it| it.name.try_into().ok()).transpose())
    }

    /// Reads the roots of `holders` from the bucket and shows them to `visit`, from several threads. One that is
    /// missing is `None`.
    pub fn each_root(
        &self,
        holders: impl Iterator<Item = io::Result<Id>> + Send,
        visit: impl Fn(Id, Option<io::Result<GcRoot>>) -> io::Result<()> + Sync,
    ) -> io::Result<()> {
        in_parallel(holders, WIDTH, |holder| {
            let holder = holder?;
            let root = self.stored(Shelf::Roots, &holder).transpose();
            visit(holder, root)
        })
    }

    /// Whether the manifest, and the root that first named it, are in the bucket.
    pub fn is_durable(&self, manifest: &Id) -> bool {
        !self.staging.path(Shelf::Manifests, manifest.as_str()).exists()
            && !self.staging.lost_file(manifest.as_str()).exists()
    }

    pub fn staged_bytes(&self) -> u64 {
        self.staging.bytes()
    }

    /// How many roots and conversions are not yet in the bucket.
    pub fn waiting(&self) -> io::Result<usize> {
        Ok(self.staging.names(Shelf::Roots)?.len() + self.staging.names(Shelf::Conversions)?.len())
    }

    /// Why uploads fail, while they do.
    pub fn trouble(&self) -> Option<String> {
        fs::read_to_string(self.staging.trouble_file()).ok()
    }

    /// Waits until every root so far is in the bucket, or until uploads have failed for `patience`.
    pub async fn flush(&self, patience: Duration) -> io::Result<()> {
        // They go up in order.
        self.wait_until_sent(Shelf::Roots, self.staging.names(Shelf::Roots)?.pop(), patience).await
    }

    /// The same for conversions, and their layers.
    pub async fn flush_conversions(&self, patience: Duration) -> io::Result<()> {
        self.wait_until_sent(Shelf::Conversions, self.staging.names(Shelf::Conversions)?, patience).await
    }

    /// Waits until uploads have made `is_enough` true, or have failed for `patience`.
    pub fn wait_for_uploads(
        &self,
        patience: Duration,
        is_enough: impl Fn() -> io::Result<bool>,
    ) -> io::Result<()> {
        let mut last_well = Instant::now();
        while !is_enough()? {
            self.check_uploads(&mut last_well, patience)?;
            std::thread::sleep(SHORTEST_NAP);
        }
        Ok(())
    }

    async fn wait_until_sent(
        &self,
        shelf: Shelf,
        names: impl IntoIterator<Item = String>,
        patience: Duration,
    ) -> io::Result<()> {
        let (began, mut last_well) = (Instant::now(), Instant::now());
        for name in names {
            while self.staging.path(shelf, &name).exists() {
                self.check_uploads(&mut last_well, patience)?;
                // In an outage, every paused sandbox of a cluster waits here.
                tokio::time::sleep((began.elapsed() / 8).clamp(SHORTEST_NAP, Duration::from_secs(1))).await;
            }
        }
        Ok(())
    }

    fn check_uploads(&self, last_well: &mut Instant, patience: Duration) -> io::Result<()> {
        match self.trouble() {
            Some(cause) if last_well.elapsed() >= patience => {
                Err(io::Error::other(format!("uploads to the store fail, and will be tried again: {cause}")))
            }
            Some(_) => Ok(()),
            None => {
                *last_well = Instant::now();
                Ok(())
            }
        }
    }

    pub(crate) fn staged(&self, shelf: Shelf, name: &str) -> io::Result<Option<Bytes>> {
        Ok(found(fs::read(self.staging.path(shelf, name)))?.map(Into::into))
    }

    /// A document from the bucket itself.
    pub(crate) fn stored<T: DeserializeOwned>(&self, shelf: Shelf, id: &Id) -> io::Result<Option<T>> {
        found(self.fetch(&shelf.key(id), |bytes| document::decode(&bytes)))
    }

    pub(crate) fn stored_state(&self, id: &Id) -> io::Result<Bytes> {
        self.fetch(&Shelf::States.key(id), |bytes| match aenv_layer::unwrap(Arc::new(bytes.to_vec()))? {
            state if state.has_checksums || !self.is_far() => {
                Ok(state.file.read_range(0, state.file.size())?.into())
            }
            _ => Err(io::Error::new(ErrorKind::InvalidData, "it is damaged")),
        })
    }

    /// Straight to the bucket.
    pub(crate) fn replace(&self, shelf: Shelf, id: &Id, document: &impl Serialize) -> io::Result<()> {
        let bytes = document::encode(document)?;
        self.bucket.put(&shelf.key(id), &|output| output.write_all(&bytes))
    }

    fn put_document(&self, shelf: Shelf, id: &Id, document: &impl Serialize) -> io::Result<Bytes> {
        let bytes = document::encode(document)?;
        self.put_with(shelf, id, |file| file.write_all(&bytes)).map(|()| bytes.into())
    }

    /// What fails to `open` may have been damaged on the way.
    fn fetch<T>(&self, key: &str, open: impl Fn(Bytes) -> io::Result<T>) -> io::Result<T> {
        aenv_layer::trying_again(|| self.is_far(), || self.bucket.get(key).and_then(&open))
            .map_err(|error| about(format!("the store's {key}"), &error))
    }

    /// From memory, from staging or from the metadata cache.
    fn near(&self, shelf: Shelf, id: &Id) -> io::Result<Option<Bytes>> {
        let remembered = lock(&self.remembered).0.get(&shelf.key(id)).cloned();
        let fresh = remembered.map_or_else(|| self.staged(shelf, id.as_str()), |bytes| Ok(Some(bytes)))?;
        let Some(cache) = &self.metadata_cache else { return Ok(fresh) };
        cache.touch(id);
        Ok(fresh.or_else(|| cache.get(id)))
    }

    fn keep_fetched(&self, shelf: Shelf, id: &Id, bytes: Bytes) {
        self.metadata_cache.iter().for_each(|cache| cache.put(id, &bytes));
        self.remember(shelf.key(id), bytes);
    }

    /// For a staged object that is now in the bucket, and about to leave staging.
    pub(crate) fn keep_uploaded(&self, shelf: Shelf, id: &Id) {
        if let (Some(cache), Shelf::Manifests | Shelf::States) = (&self.metadata_cache, shelf)
            && let Ok(Some(bytes)) = self.staged(shelf, id.as_str())
        {
            cache.put(id, &bytes);
        }
    }

    pub(crate) fn is_far(&self) -> bool {
        self.bucket.local().is_none()
    }

    fn remember(&self, key: String, bytes: Bytes) {
        if self.is_far() {
            let (objects, size) = &mut *lock(&self.remembered);
            if *size > MAX_REMEMBERED_BYTES {
                (*objects, *size) = Default::default();
            }
            *size += bytes.len();
            objects.insert(key, bytes);
        }
    }
}
