//! A writable disk: a stack with a draft on top.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, RwLock, RwLockWriteGuard};

use crate::draft::page_runs;
use crate::{Draft, SECTOR, Source, Stack, in_memory};

pub struct Volume {
    size: u64,
    scratch: PathBuf,
    layers: RwLock<Layers>,
}

struct Layers {
    lower: Arc<Stack>,
    /// Made by the first write, so that an idle volume costs no file and seals to nothing.
    top: Option<Draft>,
}

impl Layers {
    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        match &self.top {
            Some(top) => top.read_over(&*self.lower, buffer, offset),
            None => self.lower.read_at(buffer, offset),
        }
    }

    fn write_at(&mut self, data: &[u8], offset: u64, scratch: &Path) -> io::Result<()> {
        let end = offset + data.len() as u64;
        let (first, last) = (offset - offset % SECTOR, end.next_multiple_of(SECTOR));
        if (first, last) != (offset, end) {
            let mut sectors = vec![0; in_memory(last - first)];
            self.read_at(&mut sectors, first)?;
            crate::put(&mut sectors, in_memory(offset - first), data);
            return self.write_at(&sectors, first, scratch);
        }
        match &mut self.top {
            Some(top) => top,
            empty => empty.insert(Draft::create(scratch)?),
        }
        .write_at(data, offset)
    }
}

impl Volume {
    /// A volume that refuses writes past `size` and keeps its draft in the directory `scratch`.
    pub fn new(lower: Arc<Stack>, size: u64, scratch: &Path) -> Self {
        Self { size, scratch: scratch.to_owned(), layers: RwLock::new(Layers { lower, top: None }) }
    }

    pub fn write_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_quota(data, offset)?;
        self.lock().write_at(data, offset, &self.scratch)
    }

    /// Like [`Self::write_at`], but stores only the pages that differ from what the volume holds.
    pub fn write_changes_at(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.check_quota(data, offset)?;
        let mut layers = self.lock();
        let mut held = vec![0; data.len()];
        if layers.read_at(&mut held, offset).is_err() {
            // The VMM will not offer these pages again, and comparing only saves space.
            return layers.write_at(data, offset, &self.scratch);
        }
        page_runs(offset, data.len(), |page| data[page.clone()] != held[page])
            .into_iter()
            .filter(|(_, changed)| *changed)
            .try_for_each(|(run, _)| {
                layers.write_at(&data[run.clone()], offset + run.start as u64, &self.scratch)
            })
    }

    /// Turns the writes since the last seal, if there are any, into a layer and hands its file to `publish`.
    ///
    /// When `publish` fails it must keep no link to the file: the writes stay on top and join the next seal.
    pub fn seal<T>(&self, publish: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<Option<T>> {
        let mut layers = self.lock();
        let Some(top) = &mut layers.top else { return Ok(None) };
        let layer = top.seal(self.size)?;
        let published = publish(top.path())?;
        *layers = Layers { lower: Arc::new(layers.lower.with(&layer, 0)), top: None };
        Ok(Some(published))
    }

    /// Puts `lower`, which must read the same, in place of everything sealed so far.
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

impl Source for Volume {
    fn size(&self) -> u64 {
        self.size
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.layers.read().expect("no writer panics").read_at(buffer, offset)
    }
}
