//! A block device: a stack of sealed layers with a writable layer on top.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock, RwLockWriteGuard};

use crate::writable::page_runs;
use crate::{Reach, SECTOR, Source, Stack, WritableLayer, in_memory};

pub struct BlockDevice {
    size: u64,
    layers: RwLock<Layers>,
}

struct Layers {
    lower: Arc<Stack>,
    /// Created by the first write, so that an idle device has no file and sealing it adds no layer.
    top: Option<WritableLayer>,
    top_path: PathBuf,
    is_closed: bool,
}

impl Layers {
    fn writable(&mut self) -> io::Result<&mut WritableLayer> {
        self.check_open()?;
        Ok(match &mut self.top {
            Some(top) => top,
            empty => empty.insert(WritableLayer::open(&self.top_path)?),
        })
    }

    fn check_open(&self) -> io::Result<()> {
        if self.is_closed { Err(io::Error::other("the device is closed")) } else { Ok(()) }
    }
}

impl BlockDevice {
    /// Opens a device of `size` bytes. If a crashed process left a writable layer at `top_path`, its writes are kept.
    pub fn open(lower: Arc<Stack>, size: u64, top_path: PathBuf) -> io::Result<Self> {
        let top = top_path.try_exists()?.then(|| WritableLayer::open(&top_path)).transpose()?;
        Ok(Self { size, layers: RwLock::new(Layers { lower, top, top_path, is_closed: false }) })
    }

    pub fn unsealed_bytes(&self) -> u64 {
        self.layers.read().expect("no writer panics").top.as_ref().map_or(0, WritableLayer::unsealed_bytes)
    }

    pub fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.write_within(Reach::Remote, data, offset)
    }

    /// If the write covers only part of a sector, the rest of that sector is read first, within `reach`.
    pub fn write_within(&self, reach: Reach, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_quota(data, offset)?;
        let end = offset + data.len() as u64;
        let (first, last) = (offset - offset % SECTOR, end.next_multiple_of(SECTOR));
        if (first, last) == (offset, end) {
            return self.lock().writable()?.write_at(data, offset);
        }
        let mut sectors = vec![0; in_memory(last - first)];
        loop {
            // This read may wait for the store, so it holds no lock, and is repeated if a seal came between.
            let lower = self.sealed();
            lower.read_within(reach, &mut sectors, first)?;
            let mut layers = self.lock();
            if Arc::ptr_eq(&lower, &layers.lower) {
                layers.top.iter().try_for_each(|top| top.read_own(&mut sectors, first).map(drop))?;
                crate::put(&mut sectors, in_memory(offset - first), data);
                return layers.writable()?.write_at(&sectors, first);
            }
        }
    }

    /// Writes whole sectors at several offsets, which must not overlap.
    pub fn write_scattered(&self, pieces: &[(u64, &[u8])]) -> io::Result<()> {
        pieces.iter().try_for_each(|(offset, data)| self.check_quota(data, *offset))?;
        if pieces.is_empty() { Ok(()) } else { self.lock().writable()?.write_scattered(pieces) }
    }

    /// Like [`Self::write_within`], but stores only the pages that differ from the device's content.
    pub fn write_changes_at(&self, reach: Reach, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_quota(data, offset)?;
        let mut held = vec![0; data.len()];
        self.read_within(reach, &mut held, offset)?;
        page_runs(offset, data.len(), |page| data[page.clone()] != held[page])
            .into_iter()
            .filter(|(_, changed)| *changed)
            .try_for_each(|(run, _)| self.write_within(reach, &data[run.clone()], offset + run.start as u64))
    }

    /// Deletes the writable layer at once, even if others still hold the device. Reads, writes and seals then fail.
    pub fn close(&self) {
        let mut layers = self.lock();
        layers.is_closed = true;
        layers.top = None;
    }

    /// Turns the writes since the last seal, if there are any, into a layer and hands its file to `publish`. Later
    /// writes go to a new writable layer at `next_path`.
    ///
    /// If `publish` fails it must keep no link to the file, because the layer stays writable until the next seal.
    pub fn seal<T>(
        &self,
        next_path: PathBuf,
        publish: impl FnOnce(&Path) -> io::Result<T>,
    ) -> io::Result<Option<T>> {
        let mut layers = self.lock();
        layers.check_open()?;
        let Some(top) = &mut layers.top else { return Ok(None) };
        let layer = top.seal(self.size)?;
        let published = publish(top.path())?;
        layers.lower = Arc::new(layers.lower.with(&layer, 0));
        layers.top = None;
        layers.top_path = next_path;
        Ok(Some(published))
    }

    /// Replaces the sealed layers with `lower`, which must have the same content.
    pub fn rebase(&self, lower: Arc<Stack>) {
        self.lock().lower = lower;
    }

    /// Everything sealed so far.
    pub fn sealed(&self) -> Arc<Stack> {
        self.lock().lower.clone()
    }

    fn check_quota(&self, data: &[u8], offset: u64) -> io::Result<()> {
        match offset.checked_add(data.len() as u64) {
            Some(end) if end <= self.size => Ok(()),
            _ => Err(rustix::io::Errno::FBIG.into()),
        }
    }

    fn lock(&self) -> RwLockWriteGuard<'_, Layers> {
        self.layers.write().expect("no writer panics")
    }
}

impl Source for BlockDevice {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_within(&self, reach: Reach, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let layers = self.layers.read().expect("no writer panics");
        layers.check_open()?;
        let whole = 0..buffer.len();
        let gaps = layers.top.as_ref().map_or_else(|| Ok(vec![whole]), |top| top.read_own(buffer, offset))?;
        let lower = layers.lower.clone();
        // The sealed layers may wait for the store, so they are read without the lock.
        drop(layers);
        for gap in gaps {
            lower.read_within(reach, &mut buffer[gap.clone()], offset + gap.start as u64)?;
        }
        Ok(())
    }
}
