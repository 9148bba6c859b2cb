//! Layers, wherever they are at the moment: staged, in the bucket, or in a registry.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::{Duration, Instant};

use aenv_layer::{FileSource, Layer, Reach, Source};
use aenv_sync::{InUse, lock};
use aenv_types::{Id, LayerId};

use crate::cache::CHUNK;
use crate::lazy::{Chunks, Lazy};
use crate::outage::LastOutage;
use crate::trace::Recorder;
use crate::{Cache, CacheReport, Miss, Origin, Piece, SEGMENT, Shelf, Store, about, found, in_memory};

/// Smaller layers are not traced, because opening one fetches most of it anyway.
const MIN_TRACED: u64 = 1 << 20;
/// Larger layers are not cached as they are uploaded, because they would only flush the cache.
const MAX_CACHED_ON_UPLOAD: u64 = 1 << 30;

/// Other nodes, which are asked for a part of a layer before the store is.
pub trait Neighbours: Send + Sync {
    fn fetch(&self, layer: &LayerId, range: Range<u64>) -> Option<Piece>;
}

pub struct Layers {
    store: Store,
    neighbours: Option<Arc<dyn Neighbours>>,
    cache: Arc<Cache>,
    timeout: Duration,
    open: InUse<Id, LayerFile>,
}

/// A layer as a bare LSMT file. It goes on reading the same when its staged file is uploaded and removed.
pub struct LayerFile {
    layers: Arc<Layers>,
    id: LayerId,
    /// The layer's registry, or `None` if the layer is in the store.
    origin: Option<Arc<dyn Origin>>,
    place: Mutex<Option<Arc<dyn Source>>>,
    /// Held while the layer is being located, which may wait for the store.
    finding: Mutex<()>,
    last_outage: LastOutage,
    size: OnceLock<u64>,
    recorder: OnceLock<Recorder>,
}

impl Layers {
    /// A read that meets an outage is retried until `timeout` has passed.
    pub fn new(
        store: Store,
        cache: Cache,
        timeout: Duration,
        neighbours: Option<Arc<dyn Neighbours>>,
    ) -> Arc<Self> {
        Arc::new(Self { store, neighbours, cache: Arc::new(cache), timeout, open: InUse::default() })
    }

    /// Reads a layer's raw bytes through the cache, for another node. That node verifies the checksums.
    pub fn read_for_neighbour(&self, id: &LayerId, range: Range<u64>) -> io::Result<Piece> {
        let origin = Arc::new(InBucket::new(&self.store, id, None));
        let blob = Lazy::open(origin, Chunks::new(self.cache.clone(), id), Duration::ZERO)?;
        let length = range.end.min(blob.size()).saturating_sub(range.start).min(SEGMENT);
        let bytes = blob.read_range(range.start, length)?.into();
        Ok(Piece { start: range.start, bytes, size: blob.size() })
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub fn report(&self) -> CacheReport {
        self.cache.report()
    }

    /// Returns a shared handle to a layer, which is read from `origin` if there is one and otherwise from the store.
    pub fn file(self: &Arc<Self>, id: &LayerId, origin: Option<Arc<dyn Origin>>) -> Arc<LayerFile> {
        self.open.get_or(Id::clone(id), || {
            Arc::new(LayerFile {
                layers: self.clone(),
                id: id.clone(),
                origin,
                place: Mutex::default(),
                finding: Mutex::default(),
                last_outage: LastOutage::default(),
                size: OnceLock::new(),
                recorder: OnceLock::new(),
            })
        })
    }

    /// Reads all of a layer, and so tests every checksum.
    pub fn verify(self: &Arc<Self>, id: &LayerId) -> io::Result<()> {
        const STEP: u64 = 1 << 20;
        let file = self.file(id, None);
        file.layer()?;
        for start in (0..file.size()).step_by(in_memory(STEP)) {
            let read = file.read_range(start, STEP.min(file.size() - start));
            read.map_err(|error| about(format!("the layer {id}"), &error))?;
        }
        Ok(())
    }

    pub(crate) fn is_open(&self, id: &Id) -> bool {
        self.open.get(id).is_some()
    }

    /// Closes the staged file of a layer that has been uploaded, so that its disk space is freed.
    pub(crate) fn moved(&self, id: &Id) {
        if let Some(file) = self.open.get(id) {
            // A lookup that is under way may have just opened the staged file, so wait for it.
            let _finding = lock(&file.finding);
            *lock(&file.place) = None;
        }
    }

    /// The part of the cache that an upload of `size` bytes should fill, so that a fresh capture need not be fetched back.
    pub(crate) fn chunks_to_fill(&self, shelf: Shelf, id: &Id, size: u64) -> Option<Chunks> {
        let is_worth_it = shelf == Shelf::Layers && self.store.is_remote() && size <= MAX_CACHED_ON_UPLOAD;
        is_worth_it.then(|| Chunks::new(self.cache.clone(), id))
    }
}

impl LayerFile {
    pub fn id(&self) -> &LayerId {
        &self.id
    }

    pub fn layer(self: &Arc<Self>) -> io::Result<Layer> {
        self.place()
            .and_then(|_| Layer::of(self.clone()))
            .map_err(|error| about(format!("the layer {}", self.id), &error))
    }

    /// Prefetches what earlier VMs read of this layer as they started, and records what this VM reads.
    pub fn warm(self: &Arc<Self>) {
        let is_remote = self.origin.is_some() || self.layers.store.is_remote();
        if is_remote && self.size() >= MIN_TRACED {
            let file: Weak<Self> = Arc::downgrade(self);
            self.recorder.get_or_init(|| Recorder::start(self.layers.store.clone(), self.id.clone(), file));
        }
    }

    /// Describes the fetch that a read at `offset` would wait for.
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
        let Layers { store, neighbours, cache, timeout, .. } = &*self.layers;
        let staged = found(FileSource::open(&store.staging().path(Shelf::Layers, self.id.as_str())))?;
        let local = match (staged, store.bucket().local()) {
            (None, Some(directory)) if self.origin.is_none() => {
                Some(FileSource::open(&directory.join(Shelf::Layers.key(&self.id)))?)
            }
            (staged, _) => staged,
        };
        if let Some(file) = local {
            return Ok(aenv_layer::unwrap(Arc::new(file))?.file);
        }
        let in_bucket = || Arc::new(InBucket::new(store, &self.id, neighbours.clone())) as _;
        let origin = self.origin.clone().unwrap_or_else(in_bucket);
        let blob = Arc::new(Lazy::open(origin, Chunks::new(cache.clone(), &self.id), *timeout)?);
        let open = || match aenv_layer::unwrap(blob.clone())? {
            unwrapped if unwrapped.has_checksums => Ok(unwrapped.file),
            _ => Err(io::Error::new(ErrorKind::InvalidData, "it is damaged, or is no ZFile with checksums")),
        };
        aenv_layer::trying_again(|| blob.distrust(0..blob.size()), open)
    }
}

impl Source for LayerFile {
    /// The size is zero until the layer has been opened or read.
    fn size(&self) -> u64 {
        self.size.get().copied().unwrap_or_default()
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.recorder.get().inspect(|recorder| recorder.note(offset..offset + buffer.len() as u64));
        if reach == Reach::Remote {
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
    layer: LayerId,
    neighbours: Option<Arc<dyn Neighbours>>,
    /// Set after corrupt data, which a neighbour's cache would only supply again.
    is_distrusted: AtomicBool,
}

impl InBucket {
    fn new(store: &Store, layer: &LayerId, neighbours: Option<Arc<dyn Neighbours>>) -> Self {
        Self { store: store.clone(), layer: layer.clone(), neighbours, is_distrusted: false.into() }
    }
}

impl Origin for InBucket {
    fn fetch(&self, range: Range<u64>) -> io::Result<Piece> {
        let is_whole = |piece: &Piece| piece.start + piece.bytes.len() as u64 == range.end.min(piece.size);
        let neighbours = self.neighbours.as_ref().filter(|_| !self.is_distrusted.load(Relaxed));
        let piece = neighbours.and_then(|neighbours| neighbours.fetch(&self.layer, range.clone()));
        match piece.filter(is_whole) {
            Some(piece) => Ok(piece),
            None => self.store.bucket().read(&Shelf::Layers.key(&self.layer), range),
        }
    }

    fn distrust(&self) {
        self.is_distrusted.store(true, Relaxed);
    }
}
