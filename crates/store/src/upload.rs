//! Empties staging into the bucket: layers and states, then the documents that name them, then the roots.
//!
//! Until its root is there, a hold keeps an object from collections.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant, UNIX_EPOCH};

use aenv_layer::{Codec, FileSource, Source};
use aenv_sync::lock;
use aenv_types::{GcRoot, Id, Snapshot};

use crate::references::needs;
use crate::staging::holder_of;
use crate::store::WIDTH;
use crate::{Conversion, Layers, Shelf, Store, about, document, found, in_parallel};

const POLL_INTERVAL: Duration = Duration::from_millis(100);
const MAX_BACKOFF: Duration = Duration::from_secs(5);
/// How soon the hold covers a root that waits behind a long upload. Until then the grace period does.
const HOLD_INTERVAL: Duration = Duration::from_secs(60);
const ROOTS_AT_ONCE: usize = 256;
/// Nothing of a batch is durable, or gives back its space, before all of it is up.
const BYTES_AT_ONCE: u64 = 256 << 20;
const LAYERS_AT_ONCE: usize = 4;
/// What nothing has needed for this long was left by a failure.
const ORPHAN_AGE: Duration = Duration::from_secs(600);

pub struct Uploader {
    store: Store,
    layers: Arc<Layers>,
    /// Layers of a batch that failed later, which need not go up twice, and when each upload began.
    sent: Mutex<HashMap<Id, Instant>>,
    /// Whether the bucket may have this uploader's hold. It is locked while the hold changes or staging shrinks.
    is_holding: Mutex<bool>,
}

/// Staged objects, each of which needs only what is in the bucket or in an earlier list.
#[derive(Default)]
struct Batch {
    blobs: HashSet<(Shelf, Id)>,
    documents: HashSet<(Shelf, Id)>,
    roots: Vec<String>,
    /// How many of the waiting roots and conversions it covers.
    entries: usize,
}

impl Uploader {
    pub fn new(store: Store, layers: Arc<Layers>) -> Self {
        // A predecessor that died may have left its hold.
        Self { store, layers, sent: Mutex::default(), is_holding: true.into() }
    }

    pub fn run(&self) -> ! {
        std::thread::scope(|scope| {
            scope.spawn(|| self.keep_holding());
            self.keep_uploading()
        })
    }

    fn keep_holding(&self) {
        loop {
            std::thread::sleep(HOLD_INTERVAL);
            // The uploads meet the same failure, and report it.
            let _ = self.hold_all_waiting();
        }
    }

    fn keep_uploading(&self) -> ! {
        let (mut backoff, mut swept, trouble) =
            (POLL_INTERVAL, Instant::now(), self.store.staging.trouble_file());
        loop {
            match self.upload_some() {
                Ok(found_work) => {
                    backoff = POLL_INTERVAL;
                    let _ = fs::remove_file(&trouble);
                    if found_work {
                        continue;
                    }
                    if swept.elapsed() > ORPHAN_AGE / 10 {
                        self.sweep();
                        swept = Instant::now();
                    }
                }
                Err(error) => {
                    tracing::warn!("an upload failed: {error}");
                    let _ = fs::write(&trouble, error.to_string());
                    if crate::is_disk_full(&error)
                        && let Err(error) = crate::backlog::send_deletions_first(&self.store, &self.layers)
                    {
                        tracing::warn!("deletions wait behind the uploads: {error}");
                    }
                    backoff = MAX_BACKOFF.min(2 * backoff);
                }
            }
            std::thread::sleep(backoff);
        }
    }

    /// Makes all that waits outlast a power cut where it is.
    pub fn secure(&self) -> io::Result<()> {
        let staging = &self.store.staging;
        for (shelf, name) in
            self.waiting()?.into_iter().filter(|(shelf, name)| !staging.is_secure(*shelf, name))
        {
            let Batch { blobs, documents, .. } = self.batch_of(shelf, &name)?;
            blobs.iter().chain(&documents).try_for_each(|(shelf, id)| staging.secure(*shelf, id.as_str()))?;
            staging.secure(shelf, &name)?;
        }
        Ok(())
    }

    /// Apart from the uploads, which may take hours.
    pub fn keep_securing(&self) -> ! {
        loop {
            std::thread::sleep(Duration::from_secs(1));
            let _ = self.secure().inspect_err(|error| tracing::warn!("cannot sync what is staged: {error}"));
        }
    }

    /// Says whether there was any.
    pub(crate) fn upload_some(&self) -> io::Result<bool> {
        let Batch { blobs, documents, roots, entries } = self.next_batch()?;
        if roots.is_empty() && documents.is_empty() {
            return Ok(false);
        }
        if !blobs.is_empty() {
            self.hold_all_waiting()?;
        }
        in_parallel(&blobs, LAYERS_AT_ONCE, |(shelf, id)| self.send_blob(*shelf, id))?;
        in_parallel(&blobs, WIDTH, |(shelf, id)| self.confirm(*shelf, id))?;
        in_parallel(&documents, WIDTH, |(shelf, id)| self.send(*shelf, id.as_str(), id))?;
        let latest: BTreeMap<_, _> =
            roots.iter().filter_map(|entry| Some((holder_of(entry)?, entry))).collect();
        in_parallel(&latest, WIDTH, |(holder, entry)| self.send(Shelf::Roots, entry, holder))?;

        let mut is_holding = lock(&self.is_holding);
        if *is_holding && self.waiting()?.len() == entries {
            self.store.hold(&self.store.staging.id, BTreeSet::new())?;
            *is_holding = false;
        }
        // Only now, since after a failure an object may have to be sent again.
        for (shelf, id) in blobs.iter().chain(&documents) {
            self.store.keep_uploaded(*shelf, id);
            fs::remove_file(self.store.staging.path(*shelf, id.as_str()))?;
            self.layers.moved(id);
        }
        roots.iter().try_for_each(|entry| fs::remove_file(self.store.staging.path(Shelf::Roots, entry)))?;
        lock(&self.sent).clear();
        Ok(true)
    }

    /// Holds all that the waiting roots and conversions need. That includes what is in the bucket already, whose other
    /// users may be deleted while they wait.
    fn hold_all_waiting(&self) -> io::Result<()> {
        let mut is_holding = lock(&self.is_holding);
        let mut objects = BTreeSet::new();
        for (shelf, name) in self.waiting()? {
            // One that cannot be read is reported when its turn comes, and must not hold up those before it.
            objects.extend(self.references_of(shelf, &name).unwrap_or_default());
        }
        if objects.is_empty() {
            return Ok(());
        }
        *is_holding = true;
        self.store.hold(&self.store.staging.id, objects)
    }

    /// A collection itself follows a manifest that is in the bucket.
    fn references_of(&self, shelf: Shelf, name: &str) -> io::Result<Vec<Id>> {
        if shelf == Shelf::Conversions {
            return Ok(self.batch_of(shelf, name)?.blobs.into_iter().map(|(_, id)| id).collect());
        }
        let mut references = Vec::new();
        for id in self.read::<GcRoot>(shelf, name)?.map(|root| root.manifests).unwrap_or_default() {
            let manifest = self.read::<Snapshot>(Shelf::Manifests, id.as_str())?;
            references.extend(manifest.iter().flat_map(crate::references::references));
            references.push(id);
        }
        Ok(references)
    }

    /// Roots in their order, and then conversions.
    fn waiting(&self) -> io::Result<Vec<(Shelf, String)>> {
        let on = |shelf| {
            self.store.staging.names(shelf).map(|names| names.into_iter().map(move |name| (shelf, name)))
        };
        Ok(on(Shelf::Roots)?.chain(on(Shelf::Conversions)?).collect())
    }

    fn next_batch(&self) -> io::Result<Batch> {
        let (mut batch, mut bytes) = (Batch::default(), 0);
        for (shelf, name) in self.waiting()?.into_iter().take(ROOTS_AT_ONCE) {
            let Batch { blobs, documents, roots, .. } = self.batch_of(shelf, &name)?;
            for (shelf, id) in blobs.difference(&batch.blobs) {
                bytes += fs::metadata(self.store.staging.path(*shelf, id.as_str()))?.len();
            }
            batch.blobs.extend(blobs);
            batch.documents.extend(documents);
            batch.roots.extend(roots);
            batch.entries += 1;
            if bytes > BYTES_AT_ONCE {
                break;
            }
        }
        Ok(batch)
    }

    /// One root or conversion, and what it needs that is staged.
    fn batch_of(&self, shelf: Shelf, name: &str) -> io::Result<Batch> {
        let mut batch = Batch::default();
        if shelf == Shelf::Roots {
            batch.roots.push(name.into());
            for id in self.read::<GcRoot>(shelf, name)?.map(|root| root.manifests).unwrap_or_default() {
                if let Some(manifest) = self.read::<Snapshot>(Shelf::Manifests, id.as_str())? {
                    batch.blobs.extend(needs(&manifest));
                    batch.documents.insert((Shelf::Manifests, id));
                }
            }
        } else if let (Ok(id), Some(conversion)) =
            (Id::try_from(name.to_owned()), self.read::<Conversion>(shelf, name)?)
        {
            batch.blobs.insert((Shelf::Layers, conversion.layer(&id)));
            batch.documents.insert((shelf, id));
        }
        batch.blobs.retain(|(shelf, id)| self.store.staging.path(*shelf, id.as_str()).exists());
        Ok(batch)
    }

    /// A blob whose upload began long ago may have been collected after all: a hold lapses in a long outage, and
    /// servers of earlier releases know no holds.
    fn confirm(&self, shelf: Shelf, id: &Id) -> io::Result<()> {
        let is_old = lock(&self.sent).get(id).is_some_and(|when| when.elapsed() > ORPHAN_AGE);
        if is_old && found(self.store.bucket.read(&shelf.key(id), 0..1))?.is_none() {
            lock(&self.sent).remove(id);
            return self.send_blob(shelf, id);
        }
        Ok(())
    }

    fn read<T: serde::de::DeserializeOwned>(&self, shelf: Shelf, name: &str) -> io::Result<Option<T>> {
        let decoded = self.store.staged(shelf, name)?.map(|bytes| document::decode(&bytes)).transpose();
        decoded.map_err(|error| {
            about(format!("delete {}", self.store.staging.path(shelf, name).display()), &error)
        })
    }

    fn send(&self, shelf: Shelf, name: &str, id: &Id) -> io::Result<()> {
        let bytes = fs::read(self.store.staging.path(shelf, name))?;
        self.store.bucket.put(&shelf.key(id), &|output| output.write_all(&bytes))
    }

    fn send_blob(&self, shelf: Shelf, id: &Id) -> io::Result<()> {
        if lock(&self.sent).contains_key(id) {
            return Ok(());
        }
        let path = self.store.staging.path(shelf, id.as_str());
        let file = FileSource::open(&path)?;
        let began = Instant::now();
        self.store.bucket.put(&shelf.key(id), &|output| {
            let mut output = self.layers.caching(shelf, id, file.size(), output);
            match aenv_layer::is_compressed(&file)? {
                true => {
                    io::copy(&mut io::BufReader::with_capacity(1 << 20, fs::File::open(&path)?), &mut output)
                        .map(drop)?
                }
                false => aenv_layer::compress(&file, Codec::Lz4, &mut output)?,
            }
            output.finish();
            Ok(())
        })?;
        lock(&self.sent).insert(id.clone(), began);
        Ok(())
    }

    /// No root waits when this runs.
    fn sweep(&self) {
        let shelves =
            Shelf::ALL.iter().flat_map(|shelf| fs::read_dir(self.store.staging.path(*shelf, ""))).flatten();
        for file in shelves.flatten() {
            // By the time of its linking: the last write to a layer may be long before its seal.
            let age =
                file.metadata().map(|file| UNIX_EPOCH + Duration::from_secs(file.ctime().unsigned_abs()));
            let is_open =
                Id::try_from(file.file_name().display().to_string()).is_ok_and(|id| self.layers.is_open(&id));
            if is_open {
                // Its last user may close it just before a root names it, so its age counts from then.
                let _ = file.metadata().and_then(|it| fs::set_permissions(file.path(), it.permissions()));
            } else if age.is_ok_and(|since| since.elapsed().is_ok_and(|age| age > ORPHAN_AGE)) {
                let _ = fs::remove_file(file.path());
            }
        }
    }
}
