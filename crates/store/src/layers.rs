//! Layers, wherever they are at the moment: staged, in the bucket, or in a registry.

use std::collections::HashMap;
use std::io::{self, ErrorKind, Write};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use aenv_layer::{FileSource, Layer, Reach, Source};
use aenv_sync::lock;
use aenv_types::Id;

use crate::cache::CHUNK;
use crate::lazy::{Caching, Chunks, Lazy};
use crate::outage::LastOutage;
use crate::trace::Recorder;
use crate::{Cache, CacheReport, Miss, Origin, Piece, SEGMENT, Shelf, Store, about, found};

/// A smaller layer is mostly fetched by opening it.
const SMALLEST_TRACED: u64 = 1 << 20;
/// A larger layer would only pass through the cache on its way up.
const MAX_CACHED_ON_UPLOAD: u64 = 1 << 30;

/// Other nodes, which are asked for a part of a layer before the store is.
pub trait Neighbours: Send + Sync {
    fn fetch(&self, layer: &Id, range: Range<u64>) -> Option<Piece>;
}

pub struct Layers {
    store: Store,
    neighbours: Option<Arc<dyn Neighbours>>,
    cache: Arc<Cache>,
    patience: Duration,
    open: Mutex<HashMap<Id, Weak<LayerFile>>>,
}

/// A layer as a bare LSMT file. It goes on reading the same when its staged file is uploaded and removed.
pub struct LayerFile {
    layers: Arc<Layers>,
    id: Id,
    /// With none, it is the store's.
    origin: Option<Arc<dyn Origin>>,
    place: Mutex<Option<Arc<dyn Source>>>,
    /// Held while the place is looked for, which may wait for the store.
    finding: Mutex<()>,
    last_outage: LastOutage,
    size: OnceLock<u64>,
    recorder: OnceLock<Recorder>,
}

impl Layers {
    /// A read that meets an outage is tried again for `patience`.
    pub fn new(store: Store, cache: Cache, patience: Duration) -> Arc<Self> {
        Self::among(None, store, cache, patience)
    }

    pub fn among(
        neighbours: Option<Arc<dyn Neighbours>>,
        store: Store,
        cache: Cache,
        patience: Duration,
    ) -> Arc<Self> {
        Arc::new(Self { store, neighbours, cache: Arc::new(cache), patience, open: Mutex::default() })
    }

    /// A layer's bytes as the bucket has them, through the cache. They are checked by the neighbour that asks.
    pub fn read_for_neighbour(&self, id: &Id, range: Range<u64>) -> io::Result<Piece> {
        let origin = Arc::new(InBucket::new(&self.store, id, None));
        let blob = Lazy::open(origin, Chunks::new(self.cache.clone(), id), Duration::ZERO)?;
        let length = range.end.min(blob.size()).saturating_sub(range.start).min(SEGMENT);
        Ok(Piece {
            start: range.start,
            bytes: blob.read_range(range.start, length)?.into(),
            size: blob.size(),
        })
    }

    /// Whether the store is anywhere but on the home's own filesystem.
    pub fn is_store_far(&self) -> bool {
        self.store.is_far()
    }

    pub fn report(&self) -> CacheReport {
        self.cache.report()
    }

    /// The store's layer, unless it has another `origin`.
    pub fn file(self: &Arc<Self>, id: &Id, origin: Option<Arc<dyn Origin>>) -> Arc<LayerFile> {
        let mut open = lock(&self.open);
        open.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (place, finding, last_outage, size, recorder) = Default::default();
            let file = Arc::new(LayerFile {
                layers: self.clone(),
                id: id.clone(),
                origin,
                place,
                finding,
                last_outage,
                size,
                recorder,
            });
            if open.len() == open.capacity() {
                open.retain(|_, file| file.strong_count() > 0);
            }
            open.insert(id.clone(), Arc::downgrade(&file));
            file
        })
    }

    pub(crate) fn is_open(&self, id: &Id) -> bool {
        lock(&self.open).get(id).is_some_and(|file| file.strong_count() > 0)
    }

    /// Its staged file is gone, and holding that open would keep the space.
    pub(crate) fn moved(&self, id: &Id) {
        let file = lock(&self.open).get(id).and_then(Weak::upgrade);
        if let Some(file) = file {
            // A search that is under way may have found the staged file.
            let _finding = lock(&file.finding);
            *lock(&file.place) = None;
        }
    }

    /// For an upload, so that what has just been captured need not be fetched back.
    pub(crate) fn caching<'a>(
        &self,
        shelf: Shelf,
        id: &Id,
        size: u64,
        output: &'a mut dyn Write,
    ) -> Caching<'a> {
        let is_worth_it = shelf == Shelf::Layers && self.store.is_far() && size <= MAX_CACHED_ON_UPLOAD;
        Caching {
            output,
            chunks: is_worth_it.then(|| Chunks::new(self.cache.clone(), id)),
            kept: 0,
            pending: Vec::new(),
        }
    }
}

impl LayerFile {
    pub fn id(&self) -> &Id {
        &self.id
    }

    pub fn layer(self: &Arc<Self>) -> io::Result<Layer> {
        self.place()
            .and_then(|_| Layer::of(self.clone()))
            .map_err(|error| about(format!("the layer {}", self.id), &error))
    }

    /// For a layer that a guest is about to start from: fetches what earlier starts read, and records this one's reads.
    pub fn warm(self: &Arc<Self>) {
        let is_far = self.origin.is_some() || self.layers.store.is_far();
        if is_far && self.size() >= SMALLEST_TRACED {
            let file: Weak<Self> = Arc::downgrade(self);
            self.recorder.get_or_init(|| Recorder::start(self.layers.store.clone(), self.id.clone(), file));
        }
    }

    /// What a read from `offset` on would wait for.
    pub fn miss_at(&self, offset: u64) -> Miss {
        let registry = self.origin.as_ref().and_then(|origin| origin.registry()).map(str::to_owned);
        Miss { registry, layer: self.id.clone(), chunk: offset / CHUNK }
    }

    fn place(&self) -> io::Result<Arc<dyn Source>> {
        let began = Instant::now();
        let _finding = lock(&self.finding);
        if let Some(file) = self.known_place() {
            return Ok(file);
        }
        self.last_outage.check_since(began)?;
        let file = self.find().inspect_err(|error| self.last_outage.note(error))?;
        self.size.get_or_init(|| file.size());
        Ok(lock(&self.place).insert(file).clone())
    }

    fn known_place(&self) -> Option<Arc<dyn Source>> {
        lock(&self.place).clone()
    }

    fn find(&self) -> io::Result<Arc<dyn Source>> {
        let (Layers { store, neighbours, cache, patience, .. }, key) =
            (&*self.layers, Shelf::Layers.key(&self.id));
        let near = match (
            found(FileSource::open(&store.staging.path(Shelf::Layers, self.id.as_str())))?,
            store.bucket.local(),
        ) {
            (None, Some(directory)) if self.origin.is_none() => {
                Some(FileSource::open(&directory.join(&key))?)
            }
            (staged, _) => staged,
        };
        if let Some(file) = near {
            return Ok(aenv_layer::unwrap(Arc::new(file))?.file);
        }
        let origin = self
            .origin
            .clone()
            .unwrap_or_else(|| Arc::new(InBucket::new(store, &self.id, neighbours.clone())));
        let blob: Arc<dyn Source> =
            Arc::new(Lazy::open(origin, Chunks::new(cache.clone(), &self.id), *patience)?);
        aenv_layer::trying_again(
            || blob.distrust(0..blob.size()),
            || match aenv_layer::unwrap(blob.clone())? {
                unwrapped if unwrapped.has_checksums => Ok(unwrapped.file),
                _ => Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "it is damaged, or is no ZFile with checksums",
                )),
            },
        )
    }
}

impl Source for LayerFile {
    /// Zero until it has been read.
    fn size(&self) -> u64 {
        self.size.get().copied().unwrap_or_default()
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.recorder.get().inspect(|recorder| recorder.note(offset..offset + buffer.len() as u64));
        if reach == Reach::Far {
            return self.place()?.read_at(buffer, offset);
        }
        let read = self.known_place().and_then(|place| place.read_within(reach, buffer, offset).ok());
        read.ok_or_else(|| self.miss_at(offset).into())
    }

    fn prefetch(&self, ranges: &[Range<u64>]) {
        self.place().iter().for_each(|place| place.prefetch(ranges));
    }
}

struct InBucket {
    store: Store,
    layer: Id,
    neighbours: Option<Arc<dyn Neighbours>>,
    /// A neighbour's cache would give the same damage again.
    is_distrusted: AtomicBool,
}

impl InBucket {
    fn new(store: &Store, layer: &Id, neighbours: Option<Arc<dyn Neighbours>>) -> Self {
        Self { store: store.clone(), layer: layer.clone(), neighbours, is_distrusted: false.into() }
    }
}

impl Origin for InBucket {
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece> {
        let is_whole = |piece: &Piece| piece.start + piece.bytes.len() as u64 == range.end.min(piece.size);
        let neighbours = self.neighbours.as_ref().filter(|_| !self.is_distrusted.load(Relaxed));
        match neighbours.and_then(|neighbours| neighbours.fetch(&self.layer, range.clone())).filter(is_whole)
        {
            Some(piece) => Ok(piece),
            None => self.store.bucket.read(&Shelf::Layers.key(&self.layer), range),
        }
    }

    fn distrust(&self) {
        self.is_distrusted.store(true, Relaxed);
    }
}
