//! Which parts of a layer are read soon after it is opened, so that the next host to open it can fetch them ahead.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_layer::Source;
use aenv_sync::lock;
use aenv_types::LayerId;
use serde::{Deserialize, Serialize};

use crate::{Shelf, Store};

const BLOCK: u64 = 32 << 10;
const MAX_BLOCKS: usize = 2048;
/// A trace is updated only if it gains at least this many blocks.
const MIN_NEW_BLOCKS: usize = 16;
const RECORDING_TIME: Duration = Duration::from_secs(60);

#[derive(Default, Serialize, Deserialize)]
struct Trace {
    /// Block numbers in the uncompressed file.
    blocks: BTreeSet<u64>,
}

/// Records which blocks are read, until [`RECORDING_TIME`] has passed or the recorder is dropped.
pub(crate) struct Recorder {
    trace: Arc<Mutex<Option<Trace>>>,
    _alive: Sender<()>,
}

impl Recorder {
    /// Prefetches the stored trace and starts recording. Failures are ignored, since they only cost speed.
    pub(crate) fn start(store: Store, id: LayerId, file: Weak<dyn Source>) -> Self {
        let trace = Arc::new(Mutex::new(Some(Trace::default())));
        let (_alive, dropped) = mpsc::channel();
        let recording = trace.clone();
        std::thread::spawn(move || {
            let Ok(known) = store.bucket().document::<Trace>(Shelf::Traces, &id) else { return };
            let mut blocks = known.unwrap_or_default().blocks;
            let ranges = blocks.iter().filter_map(|block| {
                Some(block.checked_mul(BLOCK)?..block.checked_add(1)?.checked_mul(BLOCK)?)
            });
            file.upgrade().inspect(|file| file.prefetch(&ranges.collect::<Vec<_>>()));

            let _ = dropped.recv_timeout(RECORDING_TIME);
            let seen = lock(&recording).take().unwrap_or_default();
            let room = MAX_BLOCKS.saturating_sub(blocks.len());
            let new: Vec<_> = seen.blocks.difference(&blocks).take(room).copied().collect();
            if new.len() >= MIN_NEW_BLOCKS {
                blocks.extend(new);
                let _ = store.bucket().put_document(Shelf::Traces, &id, &Trace { blocks });
            }
        });
        Self { trace, _alive }
    }

    pub(crate) fn note(&self, range: Range<u64>) {
        if let Some(trace) = lock(&self.trace).as_mut().filter(|trace| trace.blocks.len() < MAX_BLOCKS) {
            trace.blocks.extend(range.start / BLOCK..range.end.div_ceil(BLOCK));
        }
    }
}
