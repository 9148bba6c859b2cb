//! Moves staged objects to the bucket: layers and states, then the documents that name them, then the GC roots.
//!
//! Until its root is in the bucket, a hold protects each object from collection. So other roots can overtake one that waits
//! for a blob which is large, or which fails. Only the roots of one holder keep their order.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_layer::{Codec, FileSource, Source};
use aenv_sync::lock;
use aenv_types::{GcRoot, Id, Snapshot};

use crate::backlog::Deletions;
use crate::bucket::REQUESTS_AT_ONCE;
use crate::failed_uploads::{FailedUploads, MAX_BACKOFF};
use crate::lazy::Caching;
use crate::references::{needs, references};
use crate::staging::holder_of;
use crate::{Conversion, Layers, Shelf, Store, about, found, in_parallel};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const DELETIONS_INTERVAL: Duration = Duration::from_secs(1);
/// How often the hold is rewritten during a long upload. The grace period protects a newer root's objects until then.
const HOLD_INTERVAL: Duration = Duration::from_secs(60);
const ROOTS_AT_ONCE: usize = 256;
/// Bounds a batch, because none of it is durable, or frees its space, until all of it is uploaded.
const BYTES_AT_ONCE: u64 = 256 << 20;
/// A larger blob goes up beside the batches, and joins one when it is there.
const MAX_BATCHED_BLOB: u64 = 64 << 20;
const LAYERS_AT_ONCE: usize = 4;
/// A staged object that nothing has needed for this long was left behind by a failure.
const ORPHAN_AGE: Duration = Duration::from_secs(600);

pub struct Uploader {
    store: Store,
    layers: Arc<Layers>,
    failed: FailedUploads,
    /// The large blobs that roots wait for.
    large: Mutex<Vec<(Shelf, Id)>>,
    /// Those of them that are being uploaded.
    sending: Mutex<HashSet<Id>>,
    /// Why a staged root or conversion cannot be read, if one cannot.
    unreadable: Mutex<Option<String>>,
    /// The staged blobs that are uploaded, and when each upload began. A retry skips them.
    sent: Mutex<HashMap<Id, Instant>>,
    /// Whether the bucket may have this uploader's hold. It is locked while the hold changes or staging shrinks.
    is_holding: Mutex<bool>,
}

/// Staged objects to upload together. Each refers only to objects in the bucket or in an earlier field.
#[derive(Default)]
struct Batch {
    blobs: HashSet<(Shelf, Id)>,
    documents: HashSet<(Shelf, Id)>,
    roots: Vec<String>,
    /// How many of the waiting roots and conversions it covers.
    entries: usize,
    /// Whether it passes over any.
    overtakes: bool,
}

impl Uploader {
    pub fn new(layers: Arc<Layers>) -> Self {
        // A previous daemon may have died and left its hold.
        Self {
            store: layers.store().clone(),
            layers,
            failed: FailedUploads::default(),
            large: Mutex::default(),
            sending: Mutex::default(),
            unreadable: Mutex::default(),
            sent: Mutex::default(),
            is_holding: true.into(),
        }
    }

    pub fn run(&self) -> ! {
        std::thread::scope(|scope| {
            scope.spawn(|| self.keep_holding());
            for _ in 0..LAYERS_AT_ONCE {
                scope.spawn(|| self.keep_sending_large());
            }
            self.keep_uploading()
        })
    }

    /// Several threads run this, each with a blob of its own.
    fn keep_sending_large(&self) {
        loop {
            let is_free =
                |blob: &(Shelf, Id)| self.failed.is_due(blob) && lock(&self.sending).insert(blob.1.clone());
            let next = lock(&self.large).extract_if(.., |blob| is_free(blob)).next();
            let Some(blob @ (shelf, id)) = &next else {
                std::thread::sleep(POLL_INTERVAL);
                continue;
            };
            self.failed.attempt(blob, || self.hold_all_waiting().and_then(|()| self.send_blob(*shelf, id)));
            lock(&self.sending).remove(id);
        }
    }

    fn keep_holding(&self) {
        loop {
            std::thread::sleep(HOLD_INTERVAL);
            // The upload loop meets the same failure, and reports it.
            let _ = self.hold_all_waiting();
        }
    }

    fn keep_uploading(&self) -> ! {
        let error_file = self.store.staging().upload_error_file();
        let mut backoff = POLL_INTERVAL;
        let (mut swept, mut deleted) = (Instant::now(), Instant::now());
        loop {
            let outcome = self.upload_some();
            if self.report_stuck() && outcome.is_ok() && deleted.elapsed() > DELETIONS_INTERVAL {
                // A blob that keeps failing goes with the last sandbox or snapshot that needs it.
                let _ = self.send_deletions_first();
                deleted = Instant::now();
            }
            match outcome {
                Ok(found_work) => {
                    backoff = POLL_INTERVAL;
                    let _ = fs::remove_file(&error_file);
                    if found_work {
                        continue;
                    }
                    if swept.elapsed() > ORPHAN_AGE / 10 && self.store.waiting().is_ok_and(|count| count == 0)
                    {
                        self.store.staging().sweep(ORPHAN_AGE, |id| self.layers.is_open(id));
                        swept = Instant::now();
                    }
                }
                Err(error) => {
                    tracing::warn!("an upload failed: {error}");
                    let _ = fs::write(&error_file, error.to_string());
                    if crate::is_disk_full(&error)
                        && let Err(error) = self.send_deletions_first()
                    {
                        tracing::warn!("deletions wait behind the uploads: {error}");
                    }
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
            }
            std::thread::sleep(backoff);
        }
    }

    /// Tells the server's other processes whether an object cannot be uploaded, and returns the same.
    fn report_stuck(&self) -> bool {
        let staging = self.store.staging();
        let cause = self.failed.cause(|(shelf, id)| staging.contains(*shelf, id.as_str()));
        let cause = cause.or(lock(&self.unreadable).clone());
        let _ = match &cause {
            Some(cause) => fs::write(staging.stuck_upload_file(), cause),
            None => fs::remove_file(staging.stuck_upload_file()),
        };
        cause.is_some()
    }

    /// Syncs everything that waits for upload, so that it survives a power cut.
    pub fn secure(&self) -> io::Result<()> {
        let staging = self.store.staging();
        let mut waiting = staging.waiting()?;
        waiting.retain(|(shelf, name)| !staging.is_secure(*shelf, name));
        for (shelf, name) in waiting {
            let Batch { blobs, documents, .. } = self.batch_of(shelf, &name)?;
            blobs.iter().chain(&documents).try_for_each(|(shelf, id)| staging.secure(*shelf, id.as_str()))?;
            staging.secure(shelf, &name)?;
        }
        Ok(())
    }

    /// Runs in a thread of its own, because an upload may take hours.
    pub fn keep_securing(&self) -> ! {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let _ = self.secure().inspect_err(|error| tracing::warn!("cannot sync what is staged: {error}"));
        }
    }

    /// Uploads one batch. Returns false if nothing was ready.
    pub(crate) fn upload_some(&self) -> io::Result<bool> {
        let staging = self.store.staging();
        let Batch { blobs, documents, roots, entries, overtakes } = self.next_batch()?;
        if roots.is_empty() && documents.is_empty() {
            return Ok(false);
        }
        if overtakes || !blobs.is_empty() {
            self.hold_all_waiting()?;
        }
        in_parallel(&blobs, LAYERS_AT_ONCE, |blob @ (shelf, id)| {
            self.failed.attempt(blob, || self.send_blob(*shelf, id));
            Ok(())
        })?;
        if !blobs.iter().all(|(_, id)| lock(&self.sent).contains_key(id)) {
            // The next batch leaves out what has failed.
            return Ok(true);
        }
        in_parallel(&blobs, REQUESTS_AT_ONCE, |(shelf, id)| self.confirm(*shelf, id))?;
        in_parallel(&documents, REQUESTS_AT_ONCE, |(shelf, id)| self.send(*shelf, id.as_str(), id))?;
        let latest: BTreeMap<_, _> =
            roots.iter().filter_map(|entry| Some((holder_of(entry)?, entry))).collect();
        in_parallel(&latest, REQUESTS_AT_ONCE, |(holder, entry)| self.send(Shelf::Roots, entry, holder))?;

        let mut is_holding = lock(&self.is_holding);
        if *is_holding && staging.waiting()?.len() == entries {
            self.store.hold(&staging.id, BTreeSet::new())?;
            *is_holding = false;
        }
        // Staged files are removed last, because after a failure an object may have to be sent again.
        for (shelf, id) in blobs.iter().chain(&documents) {
            self.store.keep_uploaded(*shelf, id);
            staging.remove(*shelf, id.as_str())?;
            self.layers.moved(id);
        }
        roots.iter().try_for_each(|entry| staging.remove(Shelf::Roots, entry))?;
        lock(&self.sent).retain(|id, _| self.is_staged(id));
        Ok(true)
    }

    /// Holds all that the waiting roots and conversions need. That includes objects which are in the bucket already,
    /// since their other users may be deleted meanwhile.
    fn hold_all_waiting(&self) -> io::Result<()> {
        let mut is_holding = lock(&self.is_holding);
        let objects = self.references_of_all(self.store.staging().waiting()?);
        if objects.is_empty() {
            return Ok(());
        }
        *is_holding = true;
        self.store.hold(&self.store.staging().id, objects)
    }

    /// Sends the ended GC roots out of order, once the hold covers the entries that they overtake, and only those.
    pub(crate) fn send_deletions_first(&self) -> io::Result<()> {
        let staging = self.store.staging();
        let mut is_holding = lock(&self.is_holding);
        let deletions = Deletions::find(staging, &self.layers)?;
        if deletions.is_empty() {
            return Ok(());
        }
        let mut overtaken = staging.waiting()?;
        overtaken.retain(|(_, name)| !deletions.includes(name));
        let mut objects = self.references_of_all(overtaken);
        // On a full disk the hold must fit a spare file, so it leaves out what has not reached the bucket.
        objects.retain(|id| !self.is_staged(id) || lock(&self.sent).contains_key(id));
        *is_holding = true;
        self.store.hold(&staging.id, objects)?;
        deletions.send(staging, self.store.bucket())
    }

    fn is_staged(&self, id: &Id) -> bool {
        Shelf::ALL.iter().any(|shelf| self.store.staging().contains(*shelf, id.as_str()))
    }

    /// An unreadable entry is skipped: [`Self::next_batch`] reports it.
    fn references_of_all(&self, entries: Vec<(Shelf, String)>) -> BTreeSet<Id> {
        entries.iter().flat_map(|(shelf, name)| self.references_of(*shelf, name)).flatten().collect()
    }

    /// The objects that a staged root or conversion needs. A collection follows manifests in the bucket by itself.
    fn references_of(&self, shelf: Shelf, name: &str) -> io::Result<Vec<Id>> {
        if shelf == Shelf::Conversions {
            return Ok(self.batch_of(shelf, name)?.blobs.into_iter().map(|(_, id)| id).collect());
        }
        let mut ids = Vec::new();
        for id in self.read::<GcRoot>(shelf, name)?.map(|root| root.manifests).unwrap_or_default() {
            let manifest = self.read::<Snapshot>(Shelf::Manifests, id.as_str())?;
            ids.extend(manifest.iter().flat_map(references));
            ids.push(id.into());
        }
        Ok(ids)
    }

    fn next_batch(&self) -> io::Result<Batch> {
        let staging = self.store.staging();
        let size =
            |(shelf, id): &(Shelf, Id)| staging.path(*shelf, id.as_str()).metadata().map_or(0, |it| it.len());
        let is_unsent = |(_, id): &&(Shelf, Id)| !lock(&self.sent).contains_key(id);
        let (mut batch, mut bytes) = (Batch::default(), 0);
        let (mut passed_over, mut large, mut unreadable) = (HashSet::new(), Vec::new(), None);
        for (shelf, name) in staging.waiting()? {
            let own = self.batch_of(shelf, &name).inspect_err(|error| unreadable = Some(error.to_string()));
            let unsent = Vec::from_iter(own.iter().flat_map(|own| &own.blobs).filter(is_unsent).cloned());
            for blob in unsent.iter().filter(|blob| size(blob) > MAX_BATCHED_BLOB) {
                large.extend((!large.contains(blob)).then(|| blob.clone()));
            }
            let holder = holder_of(&name);
            let is_ready = unsent.iter().all(|blob| !large.contains(blob) && self.failed.is_due(blob))
                && !holder.as_ref().is_some_and(|holder| passed_over.contains(holder));
            let (Ok(own), true) = (own, is_ready) else {
                passed_over.extend(holder);
                batch.overtakes = true;
                continue;
            };
            bytes += unsent.iter().filter(|blob| !batch.blobs.contains(blob)).map(size).sum::<u64>();
            batch.blobs.extend(own.blobs);
            batch.documents.extend(own.documents);
            batch.roots.extend(own.roots);
            batch.entries += 1;
            if bytes > BYTES_AT_ONCE || batch.entries == ROOTS_AT_ONCE {
                break;
            }
        }
        *lock(&self.large) = large;
        *lock(&self.unreadable) = unreadable;
        Ok(batch)
    }

    /// Returns one root or conversion together with the staged objects that it needs.
    fn batch_of(&self, shelf: Shelf, name: &str) -> io::Result<Batch> {
        let mut batch = Batch::default();
        if shelf == Shelf::Roots {
            batch.roots.push(name.into());
            for id in self.read::<GcRoot>(shelf, name)?.map(|root| root.manifests).unwrap_or_default() {
                if let Some(manifest) = self.read::<Snapshot>(Shelf::Manifests, id.as_str())? {
                    batch.blobs.extend(needs(&manifest));
                    batch.documents.insert((Shelf::Manifests, id.into()));
                }
            }
        } else if let Some(conversion) = self.read::<Conversion>(shelf, name)?
            && let Ok(id) = Id::try_from(name.to_owned())
        {
            batch.blobs.insert((Shelf::Layers, conversion.layer(&id).into()));
            batch.documents.insert((shelf, id));
        }
        batch.blobs.retain(|(shelf, id)| self.store.staging().contains(*shelf, id.as_str()));
        Ok(batch)
    }

    /// Sends a blob again if its upload began long ago and it has been collected since. That can happen because a hold
    /// expires in a long outage, and because servers of the first release ignore holds.
    fn confirm(&self, shelf: Shelf, id: &Id) -> io::Result<()> {
        let is_old = lock(&self.sent).get(id).is_some_and(|when| when.elapsed() > ORPHAN_AGE);
        if is_old && found(self.store.bucket().size(shelf, id))?.is_none() {
            lock(&self.sent).remove(id);
            return self.send_blob(shelf, id);
        }
        Ok(())
    }

    fn read<T: serde::de::DeserializeOwned>(&self, shelf: Shelf, name: &str) -> io::Result<Option<T>> {
        let staging = self.store.staging();
        let advise = |error| about(format!("delete {}", staging.path(shelf, name).display()), &error);
        staging.document(shelf, name).map_err(advise)
    }

    fn send(&self, shelf: Shelf, name: &str, id: &Id) -> io::Result<()> {
        let bytes = fs::read(self.store.staging().path(shelf, name))?;
        self.store.bucket().put(&shelf.key(id), &|output| output.write_all(&bytes))
    }

    fn send_blob(&self, shelf: Shelf, id: &Id) -> io::Result<()> {
        if lock(&self.sent).contains_key(id) {
            return Ok(());
        }
        let path = self.store.staging().path(shelf, id.as_str());
        let file = FileSource::open(&path)?;
        let began = Instant::now();
        self.store.bucket().put_large(&shelf.key(id), file.size(), &|output| {
            let mut output = Caching::new(output, self.layers.chunks_to_fill(shelf, id, file.size()));
            if aenv_layer::is_compressed(&file)? {
                io::copy(&mut io::BufReader::with_capacity(1 << 20, fs::File::open(&path)?), &mut output)?;
            } else {
                aenv_layer::compress(&file, Codec::Lz4, &mut output)?;
            }
            output.finish();
            Ok(())
        })?;
        lock(&self.sent).insert(id.clone(), began);
        Ok(())
    }
}
