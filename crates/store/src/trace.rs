//! Which parts of a layer are read soon after it is opened, so that the next host to open it can fetch them ahead.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_layer::Source;
use aenv_sync::lock;
use aenv_types::Id;
use serde::{Deserialize, Serialize};

use crate::{Shelf, Store};

const BLOCK: u64 = 32 << 10;
const MAX_BLOCKS: usize = 2048;
/// Fewer are not worth a request of their own.
const FEWEST_NEW_BLOCKS: usize = 16;
const RECORDING_TIME: Duration = Duration::from_secs(60);

#[derive(Default, Serialize, Deserialize)]
struct Trace {
    /// Of the uncompressed file.
    blocks: BTreeSet<u64>,
}

/// Records until its time is up or it is dropped.
pub(crate) struct Recorder {
    trace: Arc<Mutex<Option<Trace>>>,
    _alive: Sender<()>,
}

impl Recorder {
    /// Also prefetches what earlier recorders saw. It is all a matter of speed, so failures are passed over.
    pub(crate) fn start(store: Store, id: Id, file: Weak<dyn Source>) -> Self {
        let (trace, (_alive, dropped)) = (Arc::new(Mutex::new(Some(Trace::default()))), mpsc::channel());
        let recording = trace.clone();
        std::thread::spawn(move || {
            let Ok(known) = store.stored::<Trace>(Shelf::Traces, &id).map(Option::unwrap_or_default) else {
                return;
            };
            let ranges = known.blocks.iter().filter_map(|block| {
                Some(block.checked_mul(BLOCK)?..block.checked_add(1)?.checked_mul(BLOCK)?)
            });
            file.upgrade().inspect(|file| file.prefetch(&ranges.collect::<Vec<_>>()));

            let _ = dropped.recv_timeout(RECORDING_TIME);
            let seen = lock(&recording).take().unwrap_or_default();
            let new: Vec<_> = seen
                .blocks
                .difference(&known.blocks)
                .take(MAX_BLOCKS.saturating_sub(known.blocks.len()))
                .collect();
            if new.len() >= FEWEST_NEW_BLOCKS {
                let _ = store.replace(
                    Shelf::Traces,
                    &id,
                    &Trace { blocks: known.blocks.iter().chain(new).copied().collect() },
                );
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
