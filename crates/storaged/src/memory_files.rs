//! The files that VMMs map as their guests' memory.
//!
//! The host's page cache is per file, so VMs share pages only by sharing a file. All restores of one snapshot get the
//! same file. A paused sandbox's snapshot is its alone, so it gets the file of an ancestor, and an **overlay**: the pages
//! that have changed since, which are written into its VMM before the guest runs.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_host::Pages;
use aenv_layer::{Layer, Reach, Stack};
use aenv_store::LayerFile;
use aenv_sync::InUse;
use aenv_types::LayerId;

use crate::attachment::Export;
use crate::{lock, stacks};

/// An overlay is copied whole, and the host cannot drop it. Past this size, a file that is read on demand is better.
const MAX_OVERLAY: u64 = 32 << 20;
/// How long a file stays after a VM of it has started or been captured. The host may drop its pages sooner.
const CACHE_TIME: Duration = Duration::from_secs(600);
const MAX_CACHED: usize = 256;

#[derive(Default)]
pub(crate) struct MemoryFiles {
    /// By their layers and size.
    open: InUse<(Vec<LayerId>, u64), Export>,
    /// Those of base snapshots.
    kept: Mutex<HashMap<Vec<LayerId>, Arc<Export>>>,
    /// Oldest first.
    cached: Mutex<VecDeque<(Instant, Arc<Export>)>>,
}

impl MemoryFiles {
    pub(crate) fn get_or_export(
        &self,
        layers: &[LayerId],
        size: u64,
        export: impl FnOnce() -> io::Result<Export>,
    ) -> io::Result<Arc<Export>> {
        self.open.get_or_try((layers.to_vec(), size), || export().map(Arc::new))
    }

    /// Finds the open file that has the most of `layers`, counted from the lowest, and says how many it has.
    pub(crate) fn nearest(&self, layers: &[LayerId], size: u64) -> Option<(usize, Arc<Export>)> {
        let file = |depth| Some((depth, self.open.get(&(layers[..depth].to_vec(), size))?));
        (1..=layers.len()).rev().find_map(file)
    }

    pub(crate) fn keep(&self, layers: Vec<LayerId>, file: Arc<Export>) {
        lock(&self.kept).insert(layers, file);
    }

    pub(crate) fn keep_only(&self, stacks: &[Vec<LayerId>]) {
        lock(&self.kept).retain(|layers, _| stacks.contains(layers));
    }

    pub(crate) fn cache(&self, file: &Arc<Export>) {
        let mut cached = lock(&self.cached);
        cached.retain(|(_, other)| !Arc::ptr_eq(other, file));
        if cached.len() == MAX_CACHED {
            cached.pop_front();
        }
        cached.push_back((Instant::now(), file.clone()));
    }

    pub(crate) fn evict(&self, file: &Arc<Export>) {
        lock(&self.cached).retain(|(_, other)| !Arc::ptr_eq(other, file));
    }

    pub(crate) fn empty_cache(&self) {
        lock(&self.cached).clear();
    }

    pub(crate) fn keep_pruning(&self) -> ! {
        loop {
            std::thread::sleep(CACHE_TIME / 10);
            lock(&self.cached).retain(|(since, _)| since.elapsed() < CACHE_TIME);
        }
    }
}

/// Reads what the `upper` layers of `memory` have changed in `lower`, unless that is too much or is not on this host.
pub(crate) fn read_overlay(
    memory: &Stack,
    lower: &Stack,
    upper: &[Layer],
    upper_files: &[Arc<LayerFile>],
) -> Option<Pages> {
    let ranges = memory.changes(lower, upper);
    (ranges.iter().map(|range| range.end - range.start).sum::<u64>() <= MAX_OVERLAY).then_some(())?;
    let mut pages = Pages::zeroed(ranges).ok()?;
    let mut read = || memory.read_scattered(Reach::Local, &pages.ranges, &mut pages.bytes);
    // The pause's upload may end just now. That closes the staged file, and only opening the layer finds its new place.
    read().or_else(|_| stacks::open_layers(upper_files).and_then(|_| read())).ok()?;
    Some(pages).filter(|pages| !pages.ranges.is_empty())
}
